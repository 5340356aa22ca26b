"""Routed experts for many tokens: each expert runs once on its tokens, as laid out by `experts_plan`."""

import pypto

from pypto_moe.kernels.blocks.experts import add_in_order, await_input, stacks
from pypto_moe.kernels.blocks.ffn import ffn
from pypto_moe.kernels.blocks.rows import Index, Rows, tile_rows, to_fp32
from pypto_moe.kernels.config import (
    COMBINE_BLOCK,
    MAX_REDUCTION_ROWS,
    VECTOR_ELEMENTS,
    Experts,
    FfnTiling,
    tile_columns,
)
from pypto_moe.kernels.jit import fixed, jit_options, per_token, weight

COMBINE_TASK_ROWS = 2


def _tokens_of(
    size: int, skipped: Index, ranks: pypto.Tensor, expert: Index, count_across: pypto.Tensor, count_down: pypto.Tensor
) -> pypto.Tensor:
    """[size]: the expert's next tokens after its first `skipped`. Padding gets token 0."""
    capacity = ranks.shape[0]
    pypto.set_vec_tile_shapes(min(8192 // size, MAX_REDUCTION_ROWS), size)
    wanted = pypto.expand_clone(pypto.view(count_across, [1, size], [0, skipped + 1]), [capacity, size])
    distance = pypto.abs(pypto.sub(wanted, pypto.view(ranks, [capacity, 1], [0, expert + 1])))
    matches = pypto.maximum(pypto.add(pypto.mul(distance, -1.0), 1.0), 0.0)
    token = pypto.view(count_down, [capacity, 1], [0, 0])
    tokens = pypto.sum(pypto.mul(matches, token), 0, False)
    pypto.set_vec_tile_shapes(size)
    return pypto.cast(tokens, pypto.DT_INT32)


def _gather(source: pypto.Tensor, capacity: int, index: pypto.Tensor) -> pypto.Tensor:
    return to_fp32(pypto.index_select(Rows(0, capacity, source.shape[0]).load(source), 0, index))


def _combine(
    start: Index,
    size: int,
    results: pypto.Tensor,
    capacity: int,
    slot_rows: pypto.Tensor,
    weights: pypto.Tensor,
    out: pypto.Tensor,
) -> None:
    """Weight the results of `size` tokens and add them in slot order."""
    top_k, hidden = slot_rows.shape[1], results.shape[1]
    pypto.experimental.set_operation_options(combine_axis=False)
    # PyPTO would make a task of each gather. In a scope, all tiles that read one tile of this sum are one task.
    pypto.set_pass_options(sg_set_scope=1)
    pypto.set_vec_tile_shapes(COMBINE_TASK_ROWS, top_k, 8)
    slot_weights = pypto.add(pypto.view(weights, [size, top_k, 1], [start, 0, 0], valid_shape=[size, top_k, 1]), 0.0)
    pypto.set_vec_tile_shapes(1, top_k, tile_columns(hidden, VECTOR_ELEMENTS // top_k))
    weighted = pypto.mul(_gather(results, capacity, Rows(start, size, size).load(slot_rows)), slot_weights)
    sums = add_in_order([pypto.view(weighted, [size, 1, hidden], [0, slot, 0]) for slot in range(top_k)])
    pypto.assemble(pypto.cast(sums, out.dtype), [start, 0, 0], out)


@pypto.frontend.jit(**jit_options(blocks_in_flight=32, reads_values=True))
def experts_sorted(
    hidden_states: per_token(),
    w13: weight(3),
    w13_scale: fixed(),
    w13_smooth: fixed(),
    w2: weight(3),
    w2_scale: fixed(),
    w2_smooth: fixed(),
    count_across: fixed(),  # 0, 1, 2 and so on as a row
    count_down: fixed(),  # and as a column
    ranks: fixed(),
    slot_rows: per_token(),
    ends: fixed(),
    slot_weights: per_token(3),  # [T, K, 1]
    results: per_token(),  # scratch: the sorted rows
    out: per_token(3),  # [T, 1, H]
    experts: Experts,
    tiling: FfnTiling,
):
    pypto.experimental.set_operation_options(combine_axis=True)
    num_tokens = hidden_states.shape[0]
    hidden = hidden_states.shape[1]
    up, down = stacks(w13, w13_scale, w13_smooth, w2, w2_scale, w2_smooth, experts)
    for _ in pypto.loop(1):
        await_input(ends[0, 0], results, 0)

    for expert in pypto.loop(w13.shape[0]):
        begin = ends[0, expert] + 1
        for first in pypto.loop(begin, ends[0, expert + 1] + 1, tiling.block):
            rows = Rows(first, tiling.block, tiling.block)
            tokens = _tokens_of(tiling.block, first - begin, ranks, expert, count_across, count_down)
            tile_rows(tiling.quant_rows, hidden)
            x = _gather(hidden_states, ranks.shape[0], tokens)
            result = ffn(rows, x, up.expert(expert), down.expert(expert), tiling, experts, out.dtype)
            rows.store(pypto.cast(result, results.dtype), results)

    most_rows = 1 + ranks.shape[0] * slot_rows.shape[1] + (ranks.shape[1] - 1) * tiling.block
    # Whole blocks, then single tokens: a gather's index must have no padding.
    in_blocks = num_tokens - num_tokens % COMBINE_BLOCK
    for start in pypto.loop(0, in_blocks, COMBINE_BLOCK, submit_before_loop=True):
        _combine(start, COMBINE_BLOCK, results, most_rows, slot_rows, slot_weights, out)
    for start in pypto.loop(in_blocks, num_tokens):
        _combine(start, 1, results, most_rows, slot_rows, slot_weights, out)
