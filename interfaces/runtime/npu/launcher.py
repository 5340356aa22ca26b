"""Launches kernels on an Ascend NPU through PyPTO's public entry point."""

import contextlib
import threading
from typing import Any

import torch

from pypto_moe.interfaces.runtime import npu
from pypto_moe.interfaces.runtime.launch import KernelError, Launch
from pypto_moe.interfaces.runtime.npu import ai_cpus, compiles, padding, reservations, variants
from pypto_moe.kernels.chips import Chip

# PyPTO keeps a launch's arguments in shared objects and calls back into Python while it uses them.
_lock = threading.Lock()
_device_in_use: torch.device | None = None
_NO_SWITCH = contextlib.nullcontext()


def prepare(launch: Launch, chip: Chip, rehearses: bool = True) -> tuple[Any, list[torch.Tensor], dict[str, Any]]:
    """The jit function and its arguments. Only the rehearsal of a new routed variant needs a chip."""
    kernel = variants.scheduled(launch.kernel, chip, launch.scheduling, launch.keeps_schedule)
    if padding.is_needed():
        launch = padding.padded(launch)
    elif reservations.has_table(launch.kernel):
        kernel = reservations.reserved_copy(kernel, launch, rehearses)
    return kernel, launch.arguments(), launch.keywords


def _claim(device: torch.device) -> None:
    """PyPTO registers a compiled kernel on one device, and does not key its cache by device."""
    global _device_in_use
    if _device_in_use is not None:
        raise ValueError(
            f"This process runs kernels on {_device_in_use}, got tensors on {device}. Use one process per NPU."
        )
    compiles.redirect_output()
    ai_cpus.share()
    _device_in_use = device


def run(launch: Launch) -> None:
    """Queue the kernel on the current stream of its tensors' device."""
    device, runtime = launch.first.device, npu.backend().npu
    with _lock:
        if device != _device_in_use:
            _claim(device)
        try:
            # PyPTO takes its stream and its workspace from the current device.
            with _NO_SWITCH if runtime.current_device() == device.index else runtime.device(device.index):
                kernel, arguments, keywords = prepare(launch, npu.chip())
                kernel(*arguments, **keywords)
                if compiles.started:
                    compiles.rehearse(kernel, arguments, keywords)  # raises if PyPTO has kept no binary to launch
        except Exception as error:
            advice = compiles.note_failure() if compiles.started else ""
            raise KernelError(
                f"{launch.kernel} failed on {device}: {error}{advice}{launch.suspected_entry()}"
            ) from error
        if compiles.started:
            compiles.note_success(launch)
