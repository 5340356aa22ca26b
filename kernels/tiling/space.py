"""The legal tilings of each kernel, and the default among them.

A tiling is built by a series of named choices. Every option offered fits the chip's buffers, given the choices
before it. `default_tiling` takes the preferred option each time, and the tuner tries the others.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from pypto_moe.kernels.config import (
    ALIGNMENT,
    MAX_REDUCTION_ROWS,
    VECTOR_ELEMENTS,
    FfnTiling,
    FusionTiling,
    GateTiling,
    GroupedTiling,
    MatmulTiling,
    RouterTiling,
    ceil_div,
    round_up,
    tile_columns,
)
from pypto_moe.kernels.tiling.problem import EXPERT_BUCKETS, Problem

Choose = Callable[[str, Sequence[int], int], int]  # (name, legal options in order, preferred option) -> option

# The 910B, which is the smaller chip in each respect.
CUBE_CORES = 24
L1_BYTES = 448 * 1024  # of 512 KB; fuller tiles spill
L0_BYTES = 64 * 1024
L0C_ELEMENTS = 32 * 1024
DEQUANTISE_ELEMENTS = 20 * 1024  # a cast and a product need twice their tile
SORT_ELEMENTS = 6 * 1024  # a sort needs four times its tile

POWERS_OF_TWO = tuple(1 << exponent for exponent in range(13))


def _pick(choose: Choose, name: str, options: Iterable[int], wanted: float) -> int:
    ordered = sorted(set(options))
    return choose(name, ordered, min(ordered, key=lambda option: max(option / wanted, wanted / option)))


def _block(choose: Choose, problem: Problem) -> int:
    # Each block reads the weights once. The cost model would not charge for the bandwidth of smaller blocks.
    tokens = problem.typical_tokens
    smallest = min(tokens, 64) if tokens <= 256 else 128
    return _pick(choose, "block", [size for size in POWERS_OF_TWO if smallest <= size <= min(tokens, 256)], 128)


def _task_rows(choose: Choose, name: str, block: int, width: int, wanted: float, room: int = VECTOR_ELEMENTS) -> int:
    most = min(block, MAX_REDUCTION_ROWS, max(room // tile_columns(width), 1))
    return _pick(choose, name, [rows for rows in POWERS_OF_TWO if rows <= most], wanted)


def _matmul(
    choose: Choose,
    name: str,
    block: int,
    inner: int,
    outer: int,
    item_bytes: int,
    tasks: float,
    wanted_splits: int | None = 1,
) -> MatmulTiling:
    """Tiles for a [block, inner] x [inner, outer] product that is best spread over about `tasks` cores.

    With `wanted_splits` None, the inner axis stays whole.
    """
    m = max(block, 16)
    padded_m = round_up(m, ALIGNMENT)
    split_options = [s for s in (1, 2, 4, 5, 8, 10) if s == 1 or (wanted_splits and inner >= 512 * s)]
    splits = _pick(choose, f"{name}.splits", split_options, wanted_splits or 1)
    step = max(16, ALIGNMENT // item_bytes)
    widest = min(L0C_ELEMENTS // padded_m, L0_BYTES // (ALIGNMENT * item_bytes)) // step * step
    widths = {
        min(round_up(ceil_div(outer, parts), step), widest) for parts in (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24)
    }
    n = _pick(choose, f"{name}.n", widths, outer * splits / tasks)

    depth = round_up(ceil_div(inner, splits), ALIGNMENT)
    k_step = 128 if depth > 512 else ALIGNMENT
    deepest = L1_BYTES // ((padded_m + n) * item_bytes) // k_step * k_step
    fewest_loads = ceil_div(depth, deepest)
    loads = fewest_loads * _pick(choose, f"{name}.loads", (1, 2), 1)
    return MatmulTiling(m, n, round_up(ceil_div(depth, loads), k_step), splits)


def _cores_per_block(problem: Problem, block: int) -> float:
    return CUBE_CORES / ceil_div(problem.typical_tokens, block)


def _gate_matmul(choose: Choose, problem: Problem, block: int, tasks: float) -> MatmulTiling:
    item_bytes = 2 if problem.operands == "half" else 4
    return _matmul(choose, "gate", block, problem.hidden, problem.experts, item_bytes, tasks, 2 if block <= 32 else 4)


def _gate(choose: Choose, problem: Problem) -> GateTiling:
    block = _block(choose, problem)
    return GateTiling(
        block,
        cast_rows=_task_rows(choose, "cast_rows", block, problem.hidden, 4, 2 * VECTOR_ELEMENTS),
        gate=_gate_matmul(choose, problem, block, min(_cores_per_block(problem, block), 20)),
        logit_rows=_task_rows(choose, "logit_rows", block, problem.experts, 32, SORT_ELEMENTS),
    )


def _select_experts(choose: Choose, problem: Problem) -> RouterTiling:
    wanted = 16 if problem.typical_tokens <= 256 else 32
    return RouterTiling(_task_rows(choose, "block", problem.typical_tokens, problem.experts, wanted, SORT_ELEMENTS))


def _ffn(choose: Choose, problem: Problem) -> FfnTiling:
    hidden, intermediate = problem.hidden, problem.intermediate
    block = _block(choose, problem)
    cores = _cores_per_block(problem, block)
    # A task costs the scheduler about as much as loading 300 KB costs a core.
    up_tasks = min(cores, max(hidden * 2 * intermediate / 300_000, block / 8))
    down_tasks = min(cores, 20, max(hidden * intermediate / 200_000, block / 4))
    up = _matmul(choose, "up", block, hidden, 2 * intermediate, 1, up_tasks)
    down = _matmul(choose, "down", block, intermediate, hidden, 1, down_tasks)
    out_columns = round_up(down.n // _pick(choose, "out_parts", (1, 2), 1), ALIGNMENT)
    return FfnTiling(
        block,
        quant_rows=_task_rows(choose, "quant_rows", block, hidden, 4),
        up=up,
        act_rows=_task_rows(choose, "act_rows", block, 2 * intermediate, 8 if block <= 16 else 16),
        down=down,
        out_rows=_task_rows(choose, "out_rows", block, out_columns, block, 16 * 1024),
        out_columns=out_columns,
        merge=_pick(choose, "merge", (1, 2, 4) if block > 4 else (1,), 1 if problem.typical_tokens <= 128 else 2),
        cube_merge=_pick(choose, "cube_merge", (1, 2, 3, 4) if block > 16 else (1,), 1),
    )


def _moe_fusion(choose: Choose, problem: Problem) -> FusionTiling:
    ffn = _ffn(choose, problem)
    return FusionTiling(
        **vars(ffn),
        gate=_gate_matmul(choose, problem, ffn.block, min(_cores_per_block(problem, ffn.block), 10)),
        logit_rows=_task_rows(choose, "logit_rows", ffn.block, problem.experts, 16, SORT_ELEMENTS),
    )


def _fused_experts(choose: Choose, problem: Problem) -> FfnTiling:
    hidden, intermediate = problem.hidden, problem.intermediate
    # An expert sees about a twentieth of the tokens, and reads its weights once for each block of them.
    # The block is no choice, since the plan, which is another launch, must agree on it.
    block = dict(zip(EXPERT_BUCKETS, (1, 32, 64, 128), strict=True))[problem.max_tokens]
    item_bytes = 2 if "half" in problem.operands else 1
    up_width = intermediate * (2 if "swiglu" in problem.operands else 1)
    tasks = min(hidden * intermediate * item_bytes / (400_000 if block == 1 else 800_000), 20)
    up = _matmul(choose, "up", block, hidden, up_width, item_bytes, max(tasks * 1.2, 1), None)
    down = _matmul(choose, "down", block, intermediate, hidden, item_bytes, max(tasks, 1), None)
    out_columns = round_up(down.n, ALIGNMENT)
    return FfnTiling(
        block,
        quant_rows=_task_rows(choose, "quant_rows", block, hidden, 4, VECTOR_ELEMENTS // item_bytes),
        up=up,
        act_rows=_task_rows(choose, "act_rows", block, 2 * intermediate, 16, VECTOR_ELEMENTS // item_bytes),
        down=down,
        out_rows=_task_rows(choose, "out_rows", block, out_columns, block, 16 * 1024),
        out_columns=out_columns,
        merge=_pick(choose, "merge", (1, 2, 4, 8), 1 if block == 1 and item_bytes == 1 else 4),
        cube_merge=1,
    )


def _grouped_matmul(choose: Choose, problem: Problem) -> GroupedTiling:
    depth, width = problem.hidden, problem.intermediate
    block = _pick(choose, "block", (32, 48, 64, 80, 96, 128), 80)
    is_int8 = problem.operands == "int8"
    # With `merge` above 1, a task keeps its rows in L1 and streams the weight past them in these loads.
    n = _pick(choose, "product.n", (128, 160, 192, 256) if is_int8 else (128, 256), min(width, 160 if is_int8 else 256))
    product = MatmulTiling(block, n, _pick(choose, "product.k", (128, 256, 512, 1024), min(depth, 160_000 / n)))
    parts = _pick(choose, "parts", (1, 2, 3, 4, 6, 8), 3)  # cube tasks for a block, with two vector tasks after each
    rows_stay = round_up(block, ALIGNMENT) * depth + n * product.k <= L1_BYTES
    out_columns = n * min(ceil_div(width, n), max(DEQUANTISE_ELEMENTS // (block // 2 * n), 1) if is_int8 else 1)
    tokens = _pick(choose, "tokens", (32, 48, 64, 80, 96, 128), 80)
    chunk = _pick(choose, "chunk", (192, 384, 576, 768, 1152), 576)
    columns = _matmul(choose, "combine", tokens, 96, width, 4, CUBE_CORES, None).n
    load = max(k for k in (96, 192, 288) if chunk % k == 0 and (tokens + columns) * k * 4 <= L1_BYTES)
    return GroupedTiling(
        block,
        product,
        merge=ceil_div(ceil_div(width, n), parts) if rows_stay else 1,
        out_rows=block // 2,
        out_columns=out_columns,
        out_merge=ceil_div(ceil_div(width, out_columns), parts),
        tokens=tokens,
        chunk=chunk,
        combine=MatmulTiling(tokens, columns, load),
    )


BUILDERS: dict[str, Callable[[Choose, Problem], Any]] = {
    "gate": _gate,
    "select_experts": _select_experts,
    "ffn_shared_expert_quant": _ffn,
    "moe_fusion": _moe_fusion,
    "fused_experts": _fused_experts,
    "grouped_matmul_finalize_routing": _grouped_matmul,
}


def build_tiling(problem: Problem, choose: Choose) -> Any:
    return BUILDERS[problem.op](choose, problem)


def default_tiling(problem: Problem) -> Any:
    return build_tiling(problem, lambda name, options, preferred: preferred)
