"""The legal tilings of each kernel, and the default among them.

A tiling is built by a series of named choices. `default_tiling` takes the preferred option each time, and the tuner
tries the others.
"""

import functools
from collections.abc import Callable
from typing import Any

from pypto_moe.kernels.chips import CHIPS, Chip
from pypto_moe.kernels.sizes import (
    ALIGNMENT,
    L1_BYTES,
    MAX_TILE_COLUMNS,
    MX_TILE_COLUMNS,
    SORT_ELEMENTS,
    VECTOR_ELEMENTS,
    ceil_div,
    round_up,
)
from pypto_moe.kernels.specs import MX_STEP, W8A8, Number
from pypto_moe.kernels.tiling import decode
from pypto_moe.kernels.tiling.choices import POWERS_OF_TWO, Choose, Space
from pypto_moe.kernels.tiling.classes import (
    FfnTiling,
    FusionTiling,
    GateTiling,
    GroupedTiling,
    MatmulTiling,
    RouterTiling,
    StripTiling,
)
from pypto_moe.kernels.tiling.places import places
from pypto_moe.kernels.tiling.problem import EXPERT_BUCKETS, Problem

DEQUANTISE_ELEMENTS = 20 * 1024  # of a 910's vector buffer: a cast and a product need twice their tile

# An expert sees about a twentieth of the tokens, and reads its weights once for each block of them.
# The block is no choice, since the plan, which is another launch, must agree on it.
EXPERT_BLOCKS = dict(zip(EXPERT_BUCKETS, (1, 16, 32, 32, 64, 128), strict=True))

SMALL_GATE_BYTES = 768 * 1024
NARROW_EXPERT = 512  # the largest intermediate size of one
EXPERTS_WORKSPACE = 128 << 20


def _block(space: Space, problem: Problem) -> int:
    # Each block reads the weights once. The cost model would not charge for the bandwidth of smaller blocks.
    tokens = problem.typical_tokens
    smallest = min(tokens, 64) if tokens <= 256 else 128
    return space.pick("block", [size for size in POWERS_OF_TWO if smallest <= size <= min(tokens, 256)], 128)


def _cores_per_block(space: Space, problem: Problem, block: int) -> float:
    return space.chip.cube_cores / ceil_div(problem.typical_tokens, block)


def _gate_matmul(space: Space, problem: Problem, block: int, tasks: float) -> MatmulTiling:
    item_bytes = problem.gate_bytes
    return space.matmul("gate", block, problem.hidden, problem.experts, item_bytes, tasks, 2 if block <= 32 else 4)


def _is_small_gate(problem: Problem) -> bool:
    """Whether two cores load the weight in less time than it takes to start many."""
    is_small = problem.hidden * problem.experts * problem.gate_bytes <= SMALL_GATE_BYTES
    return is_small and problem.typical_tokens <= 16 and not problem.casts_for_gate


def _gate(space: Space, problem: Problem, logit_rows: int = 32) -> GateTiling:
    block = _block(space, problem)
    tasks = 2 if _is_small_gate(problem) else min(_cores_per_block(space, problem, block), 20)
    return GateTiling(
        block,
        cast_rows=space.task_rows("cast_rows", block, problem.hidden, 4, 2 * VECTOR_ELEMENTS),
        gate=_gate_matmul(space, problem, block, tasks),
        logit_rows=space.task_rows("logit_rows", block, problem.experts, logit_rows, SORT_ELEMENTS),
    )


def _select_experts(space: Space, problem: Problem) -> RouterTiling:
    wanted = 16 if problem.typical_tokens <= 256 else 32
    return RouterTiling(space.task_rows("block", problem.typical_tokens, problem.experts, wanted, SORT_ELEMENTS))


def _is_light(problem: Problem) -> bool:
    """Whether a 16-bit shared expert is so narrow, for so many tokens, that its tiles are best merged into tasks."""
    return problem.format.cube_bytes == 2 and problem.intermediate <= NARROW_EXPERT and problem.typical_tokens > 32


def _mx_ffn(space: Space, problem: Problem) -> FfnTiling:
    """Each vector task is joined to each cube task after it, and the scheduler pays for each join. So both are few."""
    hidden, intermediate, block = problem.hidden, problem.intermediate, _block(space, problem)
    cores = min(_cores_per_block(space, problem, block), 22)
    tasks = min(cores, max(hidden * intermediate / 100_000, block / 4))
    down = space.matmul("down", block, intermediate, hidden, 1, tasks, None, MX_STEP)
    return FfnTiling(
        block,
        quant_rows=space.task_rows("quant_rows", block, MX_TILE_COLUMNS, 8, 16 * 1024),
        up=space.matmul(
            "up", block, hidden, problem.up_width, 1, tasks * 1.2 if tasks < cores else tasks, None, MX_STEP
        ),
        act_rows=space.task_rows("act_rows", block, MX_TILE_COLUMNS, 4, 8 * 1024),
        down=down,
        out_rows=space.task_rows("out_rows", block, down.n, block, 16 * 1024),
        out_columns=down.n,
        vector_merge=space.pick("merge", (1, 2, 4), 2 if intermediate % MX_TILE_COLUMNS or block > 16 else 1),
        cube_merge=1,
    )


def _ffn(space: Space, problem: Problem) -> FfnTiling:
    if problem.format.weight is Number.MXFP8:
        return _mx_ffn(space, problem)
    if decode.serves(problem):
        return decode.shared_expert(space, problem, space.chip.cube_cores)
    hidden, intermediate, item_bytes = problem.hidden, problem.intermediate, problem.format.cube_bytes
    block = _block(space, problem)
    cores = _cores_per_block(space, problem, block)
    # A task costs the scheduler about as much as loading 300 KB costs a core.
    up_tasks = min(cores, max(hidden * 2 * intermediate * item_bytes / 300_000, block / 8))
    down_tasks = min(cores, 20, max(hidden * intermediate * item_bytes / 200_000, block / 4))
    act_rows, splits, vector_merge, merged = 16, 1, 1 if problem.typical_tokens <= 128 else 2, 1.0
    if _is_light(problem):  # one round of tasks for each matmul, with a third of the cores left to the gate
        merged = block * hidden / (space.chip.accumulator_buffer // 4) / (cores * 5 / 6)
        act_rows, splits = max(problem.typical_tokens // 16, 8), 4
        vector_merge = ceil_div(problem.typical_tokens, 128) if problem.casts_for_gate else 1  # a cast adds many tiles
    cube_merge = space.pick("cube_merge", (1, 2, 3, 4, 6, 8), merged)
    if _is_light(problem):
        up_tasks = cores * 2 / 3 * cube_merge
    up = space.matmul("up", block, hidden, 2 * intermediate, item_bytes, up_tasks, splits)
    down = space.matmul("down", block, intermediate, hidden, item_bytes, down_tasks)
    out_columns = round_up(down.n // space.pick("out_parts", (1, 2), 1), ALIGNMENT)
    return FfnTiling(
        block,
        quant_rows=space.task_rows("quant_rows", block, hidden, 4),
        up=up,
        act_rows=space.task_rows("act_rows", block, 2 * intermediate, act_rows),
        down=down,
        out_rows=space.task_rows("out_rows", block, out_columns, block, 16 * 1024),
        out_columns=out_columns,
        vector_merge=space.pick("merge", (1, 2, 4), vector_merge),
        cube_merge=cube_merge,
    )


def _router(space: Space, problem: Problem) -> StripTiling:
    """For few tokens, each core takes a strip of the experts. It loads all the tokens, so more would gain nothing."""
    whole = _gate(space, problem, logit_rows=16)
    block, experts = whole.block, problem.experts
    counts = [count for count in range(2, space.chip.cube_cores + 1) if experts % (16 * count) == 0]
    if problem.casts_for_gate or problem.typical_tokens > 32 or not counts:
        return StripTiling(**vars(whole))
    strips = space.pick("strips", [1, *counts], counts[-1])
    gate = space.matmul("strip", block, problem.hidden, experts // strips, problem.gate_bytes, 1, None)
    return StripTiling(block, whole.cast_rows, gate if strips > 1 else whole.gate, whole.logit_rows, strips)


def _moe_fusion(space: Space, problem: Problem) -> FusionTiling | StripTiling:
    if not problem.intermediate:
        return _router(space, problem)
    if decode.serves(problem):
        return decode.fusion(space, problem)
    ffn = _ffn(space, problem)
    cores, is_light = _cores_per_block(space, problem, ffn.block), _is_light(problem)
    gate_tasks = cores / 3 * ffn.cube_merge if is_light and not problem.casts_for_gate else min(cores, 10)
    return FusionTiling(
        **vars(ffn),
        gate=_gate_matmul(space, problem, ffn.block, gate_tasks),
        logit_rows=space.task_rows(
            "logit_rows", ffn.block, problem.experts, ffn.act_rows if is_light else 16, SORT_ELEMENTS
        ),
    )


def _fused_experts(space: Space, problem: Problem) -> FfnTiling:
    hidden, intermediate = problem.hidden, problem.intermediate
    block = EXPERT_BLOCKS[problem.max_tokens]
    item_bytes = problem.format.cube_bytes
    is_narrow = intermediate <= NARROW_EXPERT
    tasks = min(hidden * intermediate * item_bytes / (400_000 if block == 1 else 1_500_000), 20)
    up_tasks, down_tasks, stage_tasks = max(tasks * 1.2, 1), max(tasks, 1), 1
    if block == 1 and is_narrow:  # a rank holds all such experts of a token, which are commonly 8
        up_tasks = stage_tasks = max(space.chip.cube_cores // 8, 1)
    up = space.matmul("up", block, hidden, problem.up_width, item_bytes, up_tasks, None)
    down = space.matmul("down", block, intermediate, hidden, item_bytes, down_tasks, None)
    # A cube core idles for some 5,000 cycles between tasks, which is about as long as a tile of a narrow expert takes.
    # A rank holds enough of those to fill its cores, so each of their stages is best few tasks.
    merged = ceil_div(ceil_div(hidden, down.n), stage_tasks) if is_narrow else 1
    cube_merge = space.pick("cube_merge", range(1, 9), merged)
    out_columns = round_up(down.n, ALIGNMENT)
    if block == 1:  # one row of several cube tiles fits a vector tile
        out_columns *= min(cube_merge, max(MAX_TILE_COLUMNS // out_columns, 1))
    vector_merge = 1 if block == 1 and (item_bytes == 1 or is_narrow) else 4 if cube_merge <= 4 else 8
    return FfnTiling(
        block,
        quant_rows=space.task_rows("quant_rows", block, hidden, 4, VECTOR_ELEMENTS // item_bytes),
        up=up,
        act_rows=space.task_rows("act_rows", block, 2 * intermediate, 16, VECTOR_ELEMENTS // item_bytes),
        down=down,
        out_rows=space.task_rows("out_rows", block, out_columns, block, 16 * 1024),
        out_columns=out_columns,
        vector_merge=space.pick("merge", (1, 2, 4, 8), vector_merge),
        cube_merge=cube_merge,
    )


@functools.cache
def trips_in_flight(problem: Problem) -> int | None:
    """How many blocks of sorted experts to schedule together. None leaves the number to the kernel.

    All cores wait between one such group and the next, so more is faster. But each block holds its own workspace.
    """
    if problem.op != "fused_experts" or (block := EXPERT_BLOCKS[problem.max_tokens]) == 1:
        return None
    workspace = block * (problem.hidden + problem.up_width) * 6  # sums of 4 bytes, and operands of up to 2
    return next((trips for trips in (128, 64) if trips * workspace <= EXPERTS_WORKSPACE), None)


def _grouped_matmul(space: Space, problem: Problem) -> GroupedTiling:
    depth, width = problem.hidden, problem.intermediate
    is_int8 = problem.format is W8A8
    block = space.pick("block", (32, 48, 64, 80, 96, 128), 128 if is_int8 else 96)  # int4 pads each block in full
    # With `cube_merge` above 1, a task keeps its rows in L1 and streams the weight past them in these loads.
    n = space.pick("product.n", (128, 160, 192, 256) if is_int8 else (128, 256), min(width, 160 if is_int8 else 256))
    product = MatmulTiling(block, n, space.pick("product.k", (128, 256, 512, 1024), min(depth, 160_000 / n)))
    parts = space.pick("parts", (1, 2, 3, 4, 6, 8), 3)  # cube tasks for a block, with two vector tasks after each
    rows_stay = round_up(block, ALIGNMENT) * depth + n * product.k <= L1_BYTES
    # A cube tile that two vector tiles share would be stored twice.
    out_columns = n * min(
        ceil_div(width, n), max(space.room(DEQUANTISE_ELEMENTS) // (block // 2 * n), 1) if is_int8 else 1
    )
    return GroupedTiling(
        block,
        product,
        cube_merge=ceil_div(ceil_div(width, n), parts) if rows_stay else 1,
        out_rows=block // 2 if is_int8 else min(block // 2, 32),
        out_columns=out_columns,
        out_merge=ceil_div(ceil_div(width, out_columns), parts),
        tokens=space.pick("tokens", (16, 24, 32, 40, 48, 64, 80), 40),
    )


BUILDERS: dict[str, Callable[[Space, Problem], Any]] = {
    "gate": _gate,
    "select_experts": _select_experts,
    "ffn_shared_expert_quant": _ffn,
    "moe_fusion": _moe_fusion,
    "fused_experts": _fused_experts,
    "moe_layer": places,
    "grouped_matmul_finalize_routing": _grouped_matmul,
}


def build_tiling(chip: Chip, problem: Problem, choose: Choose) -> Any:
    return BUILDERS[problem.op](Space(chip, choose), problem)


def default_tiling(chip: Chip, problem: Problem) -> Any:
    return build_tiling(chip, problem, lambda name, options, preferred: preferred)


def _cube_tasks(problem: Problem, tiling: Any) -> list[int]:
    """For each matmul of a router or an expert, its tasks over all blocks."""
    widths = {"gate": problem.experts, "up": problem.up_width, "down": problem.hidden}
    matmuls = [(getattr(tiling, name), width) for name, width in widths.items() if hasattr(tiling, name)]
    blocks, merged = ceil_div(problem.typical_tokens, tiling.block), getattr(tiling, "cube_merge", 1)
    return [blocks * ceil_div(ceil_div(width, matmul.n) * matmul.splits, merged) for matmul, width in matmuls]


def suits(chip: Chip, problem: Problem, tiling: Any) -> bool:
    """Whether a tiling for the chip's usual model is also good on this one: no single round of tasks becomes two."""
    usual = CHIPS[chip.name].cube_cores
    return chip.cube_cores >= usual or not any(
        chip.cube_cores < tasks <= usual for tasks in _cube_tasks(problem, tiling)
    )
