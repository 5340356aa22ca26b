"""Launches kernels on an Ascend NPU through PyPTO's public entry point."""

import atexit
import functools
import os
import shutil
import tempfile
import threading

import torch

from pypto_moe.interfaces.runtime import cache
from pypto_moe.interfaces.runtime.files import cache_dir, probe
from pypto_moe.interfaces.runtime.launch import KernelError, Launch
from pypto_moe.interfaces.runtime.npu import (
    FORMAT_NZ,
    backend,
    padding,
    reservations,
    schedules,
    storage_format,
    variants,
)
from pypto_moe.kernels.catalog import SCRATCH
from pypto_moe.kernels.tiling.table import Scheduling

# PyPTO keeps a launch's arguments in shared objects and calls back into Python while it uses them.
_lock = threading.Lock()
_device_in_use: torch.device | None = None


@functools.cache
@cache.writing()
def redirect_output() -> None:
    """PyPTO would leave its build files in the working and home directories."""
    probe(cache_dir())
    folder = tempfile.mkdtemp(dir=cache_dir(), prefix="npu-")
    owner = os.getpid()
    atexit.register(lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == owner else None)
    os.environ.setdefault("TILE_FWK_OUTPUT_DIR", folder)
    os.environ.setdefault("PYPTO_HOME", folder)


def _queue(launch: Launch) -> None:
    scheduling = launch.choice.scheduling if launch.choice else Scheduling()
    is_kept = schedules.is_kept(launch)
    if is_kept:
        launch = launch.with_options(keeps_schedule=True)
    kernel = variants.scheduled(launch.kernel, scheduling, is_kept)
    layouts = {name: storage_format(weight) for name, weight in launch.cube_weights().items()}
    if padding.occur():
        launch = padding.padded(launch, [name for name, layout in layouts.items() if layout == FORMAT_NZ])
    elif SCRATCH in launch.kernel.tensors.values():  # only loops that pass rows to one another need a table
        kernel = reservations.with_room(kernel, launch, tuple(layouts.values()))
    kernel(*launch.arguments(), **launch.keywords)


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
        redirect_output()
        try:
            # PyPTO takes its stream and its workspace from the current device.
            with backend().npu.device(device.index):
                _queue(launch)
        except Exception as error:
            raise KernelError(f"{launch.kernel} failed on {device}: {error}{launch.suspected_entry()}") from error
