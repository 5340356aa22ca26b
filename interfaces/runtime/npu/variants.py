"""Copies of a kernel with other options. PyPTO compiles each copy apart, with device memory of its own."""

import functools
from typing import Any

from pypto_moe.interfaces.runtime.launch import load_kernel
from pypto_moe.interfaces.runtime.npu import compiles
from pypto_moe.kernels import releases
from pypto_moe.kernels.catalog import Kernel
from pypto_moe.kernels.chips import Chip
from pypto_moe.kernels.releases import Release
from pypto_moe.kernels.tiling.table import NEVER_EARLY, Scheduling

SCHEDULE_ROOM = 7_700_000  # bytes, as for PyPTO's own moe_fusion. Only the used part reaches the device


def jit_arguments(kernel: Any, **options: int) -> dict[str, Any]:
    """For `pypto.frontend.jit`: those of this jit function, with some options replaced."""
    from pypto_moe.kernels.jit import front_end_options

    passes = {name: options.pop(name) for name in options.keys() & {"auto_mix_partition"}}
    own = {"runtime_options": kernel._runtime_options | options, "pass_options": kernel._pass_options | passes}
    return own | front_end_options()


def copy_of(kernel: Any, **options: int) -> Any:
    import pypto

    return compiles.watched(pypto.frontend.jit(kernel._original_func, **jit_arguments(kernel, **options)))


def allowed(kernel: Kernel, chip: Chip) -> list[str]:
    """The scheduling options that may be chosen freely."""
    names = ["device_sched_mode", "stitch_function_max_num"]
    if releases.installed() is Release.WHEEL:
        return names
    is_late = chip.is_950 or "launch_early_mode" in load_kernel(kernel)._runtime_options
    return [
        *names,
        "launch_sched_aicpu_num",
        *["launch_early_mode"] * (not is_late),
        *["auto_mix_partition"] * chip.is_950,
        *["none_cacheable"] * bool(kernel.weights),
    ]


def options_of(kernel: Kernel, chip: Chip, scheduling: Scheduling, keeps_schedule: bool) -> dict[str, int]:
    """What replaces the kernel's own options on this chip. The CPU tools compile with the same."""
    options = {name: value for name, value in scheduling.options().items() if name in allowed(kernel, chip)}
    options.pop("none_cacheable", None)  # the kernel takes it as an argument
    if releases.installed() is Release.WHEEL:
        if keeps_schedule:  # it keeps none unless it is given room
            options["stitch_cfgcache_size"] = SCHEDULE_ROOM
    elif chip.is_950:  # PyPTO's later source turns the early start of the schedulers off on this chip
        options["launch_early_mode"] = NEVER_EARLY
    return options


@functools.cache
def scheduled(kernel: Kernel, chip: Chip, scheduling: Scheduling, keeps_schedule: bool) -> Any:
    """The jit function with those options."""
    return copy_of(load_kernel(kernel), **options_of(kernel, chip, scheduling, keeps_schedule))


@functools.cache
def dynamic_axes(kernel: Kernel) -> dict[str, int]:
    """For each of the kernel's tensors, how many leading axes may change their size without a new compile."""
    import pypto

    definitions, _ = load_kernel(kernel)._cached_signature
    counts = (sum(size is pypto.DYNAMIC for size in definition.shape) for definition in definitions)
    return dict(zip(kernel.tensors, counts, strict=True))
