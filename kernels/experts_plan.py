"""A counting sort of tokens by expert, for `experts_sorted`.

Each pair of a token and a local expert that it uses gets one row of the sorted results, counted from 1.
Each expert's rows are padded to whole blocks.

- `ranks[expert + 1, token]`: how many tokens up to and including this one use that expert
- `slot_rows[token, slot]`: the row with that slot's result
- `slot_weights[token, slot]`: its weight, or 0 for a slot with no local expert, whose own weight may be NaN
- `ends[0, expert + 1]`: the expert's last row

Index 0 stands for "none". The tables have a fixed length, and tokens past the last use no expert.

The sort keeps few cores busy. Where all experts quantise a token alike, the other cores do that meanwhile.
"""

import pypto

from pypto_moe.kernels.blocks.quant import quantize
from pypto_moe.kernels.blocks.rows import ONE_ROW, Rows, running_sum, tile_rows, to_fp32
from pypto_moe.kernels.jit import across_inputs, fixed, given, jit_options, known_at_launch, per_token
from pypto_moe.kernels.sizes import MAX_REDUCTION_ROWS, VECTOR_ELEMENTS, round_up, tile_columns


def _tile_rows(width: int) -> int:
    return min(1 << (8192 // round_up(width, 8)).bit_length() - 1, MAX_REDUCTION_ROWS)


def _tile(width: int) -> None:
    pypto.set_vec_tile_shapes(_tile_rows(width), round_up(width, 8))


def _one_based(index: pypto.Tensor, count: int) -> pypto.Tensor:
    """index + 1 where the index is below `count`, and 0 where it is out of range."""
    return pypto.where(pypto.ge(index, float(count)), 0.0, pypto.maximum(pypto.add(index, 1.0), 0.0))


def _expert_columns(rows: Rows, ids: pypto.Tensor, expert_map: pypto.Tensor, experts: int) -> pypto.Tensor:
    if given(expert_map) is None:
        return _one_based(to_fp32(ids), experts)
    known = _one_based(to_fp32(ids), expert_map.shape[1])
    index = pypto.cast(pypto.maximum(pypto.sub(known, 1.0), 0.0), pypto.DT_INT32)
    mapped = _one_based(pypto.gather(rows.repeat(expert_map), 1, index), experts)
    return pypto.mul(mapped, pypto.minimum(known, 1.0))


def _uses(rows: Rows, columns: pypto.Tensor, experts: int) -> pypto.Tensor:
    """[tokens, experts + 1]: 1 where a token uses an expert, in however many slots.

    PyPTO 0.2.0 gives equal tiles of a `full` one buffer, and the chip scatters in place. So this must be one tile.
    """
    is_expert = pypto.minimum(pypto.unsqueeze(pypto.arange(0.0, experts + 1.0, 1.0), 0), 1.0)
    return pypto.mul(pypto.scatter(rows.full(experts + 1, 0.0), 1, columns, 1.0), is_expert)


@pypto.frontend.jit(**jit_options(blocks_in_flight=64))
def experts_plan(
    topk_ids: per_token(),
    topk_weights: per_token(),
    expert_map: fixed(),
    hidden_states: per_token(),
    ranks: fixed(),
    slot_rows: fixed(),
    ends: fixed(),
    slot_weights: per_token(),
    quantized: per_token(),
    token_scale: per_token(),
    block: int,  # each expert gets a multiple of this many rows
):
    pypto.experimental.set_operation_options(combine_axis=False)
    num_tokens = topk_ids.shape[0]
    capacity = slot_rows.shape[0]
    top_k = slot_rows.shape[1]
    experts = ends.shape[1] - 1
    columns = pypto.tensor([capacity, top_k], pypto.DT_INT32, "columns")
    uses = pypto.tensor([capacity, experts + 1], pypto.DT_FP32, "uses")

    # Each trip of these two loops is one tile, so that no task gets an empty one.
    widest = max(expert_map.shape[1], top_k, experts + 1)
    for start in pypto.loop(0, known_at_launch(num_tokens, topk_ids), _tile_rows(widest)):
        rows = Rows.at(start, _tile_rows(widest), num_tokens)
        _tile(widest)
        column = _expert_columns(rows, rows.load(topk_ids), expert_map, experts)
        index = pypto.cast(column, pypto.DT_INT32)
        rows.store(index, columns)
        rows.store(_uses(rows, index, experts), uses)
        rows.store(pypto.where(pypto.ge(column, 1.0), rows.load(topk_weights), 0.0), slot_weights)
    padding = min(capacity, 4 * _tile_rows(max(experts + 1, top_k)))
    for start in pypto.loop(num_tokens, capacity, padding):
        rows = Rows.at(start, padding, capacity)
        pypto.set_vec_tile_shapes(padding, round_up(max(experts + 1, top_k), 8))
        rows.store(pypto.full([rows.size, top_k], 0, pypto.DT_INT32, valid_shape=[rows.valid, top_k]), columns)
        rows.store(rows.full(experts + 1, 0.0), uses)

    for _ in pypto.loop(1):
        _tile(max(experts + 1, top_k))
        rank = pypto.cumsum(uses, 0)
        totals = Rows(capacity - 1, 1, 1).load(rank)
        blocks = pypto.cast(pypto.div(totals, float(block)), pypto.DT_INT32, pypto.CastMode.CAST_CEIL)
        counts = pypto.mul(to_fp32(blocks), float(block))
        # PyPTO 9.2 transposes 16 columns at a time for this sum, and would read past a tile that has fewer.
        width = round_up(experts + 1, 16)
        pypto.set_vec_tile_shapes(width, width)  # one tile, as a row and as a column
        last = ONE_ROW.columns(running_sum(ONE_ROW.padded(counts, width), 1), 0, experts + 1)
        _tile(max(experts + 1, top_k))
        row = pypto.add(rank, pypto.sub(last, counts))
        pypto.assemble(pypto.transpose(rank, 0, 1), [0, 0], ranks)
        pypto.assemble(pypto.cast(pypto.gather(row, 1, columns), pypto.DT_INT32), [0, 0], slot_rows)
        pypto.assemble(pypto.cast(last, pypto.DT_INT32), [0, 0], ends)

    if given(quantized) is not None:
        step = min(max(capacity // 32, 2), 32)  # tokens of a task
        tile = min(step, max(VECTOR_ELEMENTS // tile_columns(hidden_states.shape[1]), 1))
        for start in pypto.loop(0, num_tokens, step):
            rows = Rows.at(start, step, num_tokens)
            pypto.experimental.set_operation_options(combine_axis=hidden_states.shape[1] > 1)
            pypto.set_pass_options(vec_nbuffer_setting=across_inputs(step // tile))
            tile_rows(tile, hidden_states.shape[1])
            values, scale = quantize(to_fp32(rows.load(hidden_states)))
            rows.store(values, quantized)
            rows.store(scale, token_scale)
