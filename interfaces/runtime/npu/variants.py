"""Copies of a kernel with other runtime options. PyPTO compiles each copy apart, with device memory of its own."""

import functools
from typing import Any

from pypto_moe.interfaces.runtime.launch import load_kernel
from pypto_moe.kernels import releases
from pypto_moe.kernels.catalog import Kernel
from pypto_moe.kernels.releases import Release
from pypto_moe.kernels.tiling.table import Scheduling

SCHEDULE_ROOM = 7_700_000  # bytes, as for PyPTO's own moe_fusion. Only the used part reaches the device


def copy_of(kernel: Any, **runtime_options: int) -> Any:
    import pypto

    from pypto_moe.kernels.jit import front_end_options

    return pypto.frontend.jit(
        kernel._original_func,
        runtime_options=kernel._runtime_options | runtime_options,
        pass_options=kernel._pass_options,
        **front_end_options(),
    )


@functools.cache
def scheduled(description: Kernel, scheduling: Scheduling, keeps_schedule: bool) -> Any:
    """The jit function with these options."""
    kernel, options = load_kernel(description), scheduling.options()
    if keeps_schedule and releases.installed() is Release.WHEEL:  # it keeps none unless it is given room
        options["stitch_cfgcache_size"] = SCHEDULE_ROOM
    return copy_of(kernel, **options) if options else kernel


@functools.cache
def dynamic_axes(kernel: Kernel) -> dict[str, int]:
    """For each of the kernel's tensors, how many leading axes may change their size without a new compile."""
    import pypto

    definitions, _ = load_kernel(kernel)._cached_signature
    counts = (sum(size is pypto.DYNAMIC for size in definition.shape) for definition in definitions)
    return dict(zip(kernel.tensors, counts, strict=True))
