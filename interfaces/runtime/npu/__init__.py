"""The Ascend NPU, as torch_npu shows it. `launcher` runs kernels on it."""

import functools
import importlib.util
import os
from collections.abc import Callable
from typing import Any

import torch

from pypto_moe.interfaces.runtime.launch import KernelError
from pypto_moe.kernels.chips import ASCEND_910, ASCEND_950, Chip

DEVICE_VARIABLE = "TILE_FWK_DEVICE_ID"
FORMAT_ND = 2
FORMAT_NZ = 29
ROW_MAJOR_FORMATS = (0, 2, 30)  # NCHW, ND and NCDHW differ in name only


def holds(tensor: torch.Tensor) -> bool:
    return not tensor.is_cpu and tensor.device.type == "npu"


@functools.cache
def backend() -> Any:
    """The torch_npu module."""
    return importlib.import_module("torch_npu")


def is_expected() -> bool:
    """Whether this machine is set up for an NPU, so that its absence is a fault."""
    return bool(os.environ.get(DEVICE_VARIABLE)) or importlib.util.find_spec("torch_npu") is not None


def why_unreachable() -> str | None:
    try:
        return None if backend().npu.is_available() else "torch_npu finds no device"
    except Exception as error:  # without CANN, its import fails in many ways
        return f"torch_npu does not load: {error}"


def is_capturing() -> bool:
    return bool(backend().npu.is_current_stream_capturing())


@functools.cache
def chip() -> Chip:
    version = backend().npu.get_soc_version()
    if not (220 <= version < 240 or 250 <= version <= 260):  # Atlas A2, A3 and the 950
        raise KernelError(f"PyPTO needs an Ascend 910B, 910C or 950, but torch_npu reports SoC version {version}.")
    cores = backend().npu.get_device_properties(backend().npu.current_device()).cube_core_num
    return (ASCEND_950 if version == 260 else ASCEND_910).with_cores(cores)


def storage_format(tensor: torch.Tensor) -> int:
    return int(backend().get_npu_format(tensor))


def is_nz(tensor: torch.Tensor) -> bool:
    return holds(tensor) and storage_format(tensor) == FORMAT_NZ


def as_nd(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if storage_format(tensor) in ROW_MAJOR_FORMATS else backend().npu_format_cast(tensor, FORMAT_ND)


def nz_copy(tensor: torch.Tensor) -> torch.Tensor:
    """An ND tensor as NZ.

    torch_npu converts a view's whole base, tiled for the base's shape, and Python cannot always tell a view. So we
    convert a copy, which is its own base.
    """
    backend().npu.config.allow_internal_format = True  # otherwise the cast silently does nothing
    return backend().npu_format_cast(tensor.clone(memory_format=torch.contiguous_format), FORMAT_NZ)


def elapsed_us(call: Callable[[], object]) -> float:
    """From when the device reaches the call until it has done all that the call has queued."""
    start, end = backend().npu.Event(enable_timing=True), backend().npu.Event(enable_timing=True)
    start.record()
    call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1000


def peak_bytes(call: Callable[[], object]) -> int:
    """The most that the call holds at once of torch's device memory, where PyPTO takes its workspace from."""
    runtime = backend().npu
    runtime.reset_peak_memory_stats()
    before = runtime.memory_allocated()
    call()
    runtime.synchronize()  # a fault on the device shows only now
    return int(runtime.max_memory_allocated() - before)


def bytes_outside_torch() -> int:
    """Of the device's memory in use, what torch does not account for. PyPTO's compiled variants are there."""
    runtime = backend().npu
    runtime.synchronize()
    free, total = runtime.mem_get_info()
    return int(total - free - runtime.memory_reserved())
