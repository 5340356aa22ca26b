"""Launches kernels on an Ascend NPU through PyPTO's public entry point."""

import atexit
import functools
import importlib
import os
import shutil
import tempfile
import threading
from collections.abc import Callable
from typing import Any

import torch

from pypto_moe.interfaces import tilings
from pypto_moe.interfaces.runtime import cache, over_reads, reservations, schedules, variants
from pypto_moe.interfaces.runtime.files import cache_dir, probe
from pypto_moe.interfaces.runtime.launch import KernelError, Launch
from pypto_moe.kernels.catalog import SCRATCH
from pypto_moe.kernels.chips import ASCEND_910, ASCEND_950, Chip
from pypto_moe.kernels.tiling.table import Scheduling

FORMAT_ND = 2
FORMAT_NZ = 29
ROW_MAJOR_FORMATS = (0, 2, 30)  # NCHW, ND and NCDHW differ in name only

# PyPTO keeps a launch's arguments in shared objects and calls back into Python while it uses them.
_lock = threading.Lock()
_device_in_use: torch.device | None = None


def holds(tensor: torch.Tensor) -> bool:
    return not tensor.is_cpu and tensor.device.type == "npu"


@functools.cache
def backend() -> Any:
    """The torch_npu module."""
    return importlib.import_module("torch_npu")


def available() -> bool:
    try:
        return bool(backend().npu.is_available())
    except (ImportError, OSError, RuntimeError):  # not installed, or installed without CANN
        return False


@functools.cache
def chip() -> Chip:
    version = backend().npu.get_soc_version()
    if version == 260:
        return ASCEND_950
    if 220 <= version < 240 or 250 <= version < 260:  # Atlas A2 and A3
        return ASCEND_910
    raise KernelError(f"PyPTO needs an Ascend 910B, 910C or 950, but torch_npu reports SoC version {version}.")


def storage_format(tensor: torch.Tensor) -> int:
    return int(backend().get_npu_format(tensor))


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


@functools.cache
@cache.writing()
def _redirect_output() -> None:
    """PyPTO would leave its build files in the working and home directories."""
    probe(cache_dir())
    folder = tempfile.mkdtemp(dir=cache_dir(), prefix="npu-")
    owner = os.getpid()
    atexit.register(lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == owner else None)
    os.environ.setdefault("TILE_FWK_OUTPUT_DIR", folder)
    os.environ.setdefault("PYPTO_HOME", folder)


def _queue(launch: Launch) -> None:
    scheduling = tilings.choose(chip(), launch.problem).scheduling if launch.problem else Scheduling()
    is_kept = schedules.is_kept(launch)
    kernel = variants.scheduled(launch.kernel, scheduling, is_kept)
    layouts = {name: storage_format(weight) for name, weight in launch.cube_weights().items()}
    if over_reads.occur():
        launch = over_reads.padded(launch, [name for name, layout in layouts.items() if layout == FORMAT_NZ])
    elif SCRATCH in launch.kernel.tensors.values():  # only loops that pass rows to one another need a table
        kernel = reservations.with_room(kernel, launch, tuple(layouts.values()))
    kernel(*(schedules.without_steering(launch) if is_kept else launch).arguments(), **launch.keywords)


def run(launch: Launch) -> None:
    """Queue the kernel on the current stream of its tensors' device."""
    global _device_in_use
    device = launch.first.device
    with _lock:
        # PyPTO registers a compiled kernel on one device and does not key its cache by device.
        if _device_in_use is None:
            _device_in_use = device
        elif device != _device_in_use:
            raise ValueError(
                f"This process runs kernels on {_device_in_use}, got tensors on {device}. Use one process per NPU."
            )
        _redirect_output()
        try:
            # PyPTO takes its stream and its workspace from the current device.
            with backend().npu.device(device.index):
                _queue(launch)
        except Exception as error:
            entry = tilings.suspected_entry(chip(), launch.problem)
            raise KernelError(f"{launch.kernel} failed on {device}: {error}{entry}") from error
