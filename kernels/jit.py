"""What every kernel's signature is made of: jit options and tensor annotations."""

import inspect
from typing import Any

import pypto

from pypto_moe.kernels.releases import Release, installed
from pypto_moe.kernels.sizes import ALIGNMENT
from pypto_moe.kernels.tiling.problem import MAX_TOKENS
from pypto_moe.kernels.tiling.table import NEVER_EARLY

RELEASE = installed()


def jit_options(*, blocks_in_flight: int, reads_values: bool = False, l2_affinity: bool = False) -> dict[str, Any]:
    """Arguments of `pypto.frontend.jit` that mean the same on every supported PyPTO.

    `blocks_in_flight` loop trips are scheduled together, and each holds its own workspace.
    `reads_values` marks a kernel whose loop bounds or offsets come from a tensor.
    `l2_affinity` runs first the task whose inputs were made last, while they are still in the L2 cache.
    """
    # Left to itself, PyPTO picks its simulator when CANN is not set up and leaves the outputs unwritten.
    runtime = {"run_mode": pypto.RunMode.NPU, "stitch_function_max_num": blocks_in_flight}
    if l2_affinity:
        runtime["device_sched_mode"] = 1
    if reads_values and RELEASE >= Release.CANN_9_1:
        runtime["launch_early_mode"] = NEVER_EARLY  # wait for the producer of those values under graph capture too
    # Tiles alone decide the tasks. Automatic merging differs between PyPTO versions.
    passes: dict[str, Any] = {"vec_nbuffer_setting": {-1: 1}, "cube_l1_reuse_setting": {-1: 1}}
    if RELEASE is Release.CANN_9_1:  # its pass TuneSyncForVF, for the 950, puts a wait one place too early
        passes["sg_set_tunevf_mode"] = 1
    return {"runtime_options": runtime, "pass_options": passes, **front_end_options()}


def front_end_options() -> dict[str, Any]:
    """CANN 9.2 defaults to a second front end. We keep to the one that every version has, while there is a choice."""
    return {"new_ir": False} if "new_ir" in inspect.signature(pypto.frontend.jit).parameters else {}


def known_at_launch(count: pypto.SymbolicScalar, dummy_value: pypto.Tensor) -> pypto.SymbolicScalar:
    """Always `count`, as a loop bound for which PyPTO keeps no schedule.

    From CANN 9.1, PyPTO builds a schedule for each new shape and never frees it, unless the kernel's loops depend on a
    tensor's value. So the bound reads a value, in a way that no value can change it.
    """
    return pypto.min(count, pypto.max(dummy_value[0, 0], MAX_TOKENS))


def loop_end(num_tokens: pypto.SymbolicScalar, dummy_value: pypto.Tensor, keeps_schedule: bool) -> pypto.SymbolicScalar:
    return num_tokens if keeps_schedule else known_at_launch(num_tokens, dummy_value)


def given(tensor: pypto.Tensor) -> pypto.Tensor | None:
    """A kernel takes no None, so a launch passes an int16 tensor for one that is absent."""
    return None if tensor.dtype == pypto.DT_INT16 else tensor


def keep_out_of_l2(is_wanted: bool, *weights: pypto.Tensor) -> None:
    """A model reads each weight once in a step, so a weight in the L2 cache only pushes out what is used again."""
    for matrix in weights:
        if is_wanted and given(matrix) is not None:
            matrix.set_cache_policy(pypto.CachePolicy.NONE_CACHEABLE, True)


def can_combine(*matrices: pypto.Tensor) -> bool:
    """Whether a kernel with these weights may set `combine_axis`, which lays a column of row sums out as a row.

    PyPTO does the same to any tile that is one column wide, such as the last of 33 columns, and then mixes up the two
    layouts.
    """
    return all(size % ALIGNMENT != 1 for matrix in matrices if given(matrix) is not None for size in matrix.shape[-2:])


def across_inputs(tiles: int) -> dict[int, int]:
    """A `vec_nbuffer_setting` that puts `tiles` like tiles in a task, even if different tasks make their inputs."""
    return {-2: 1, -1: tiles} if tiles > 1 else {-1: 1}


# PyPTO renames an annotation in place, so each parameter needs an object of its own.
# No annotation names a dtype: PyPTO takes it from the tensor and compiles once for each.


def per_token(rank: int = 2) -> pypto.Tensor:
    """A row-major tensor whose number of rows may change without a new compile."""
    return pypto.Tensor([pypto.DYNAMIC] + [pypto.STATIC] * (rank - 1), format=pypto.TileOpFormat.TILEOP_ND)


def table() -> pypto.Tensor:
    """A row-major matrix whose numbers of rows and columns may both change without a new compile."""
    return pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC], format=pypto.TileOpFormat.TILEOP_ND)


def fixed(rank: int = 2) -> pypto.Tensor:
    """A row-major tensor of fixed shape."""
    return pypto.Tensor([pypto.STATIC] * rank, format=pypto.TileOpFormat.TILEOP_ND)


def scales() -> pypto.Tensor:
    """A row-major tensor of fixed shape, whose number of axes depends on the format."""
    return pypto.Tensor([pypto.STATIC, ...], format=pypto.TileOpFormat.TILEOP_ND)


def weight(rank: int = 2) -> pypto.Tensor:
    """A matmul weight. With no format named, the launcher asks the tensor whether it is ND or NZ."""
    return pypto.Tensor([pypto.STATIC] * rank)
