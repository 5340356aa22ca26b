"""The plan of `experts_sorted` for many tokens: a counting sort of tokens by expert.

Each pair of a token and a local expert that it uses gets one row of the sorted results, counted from 1.
Each expert's rows are padded to whole blocks.

- `ranks[expert + 1, token]`: how many tokens up to and including this one use that expert
- `slot_rows[token, slot]`: the row with that slot's result
- `slot_weights[token, slot]`: its weight, or 0 for a slot with no local expert, whose own weight may be NaN
- `ends[0, expert + 1]`: the expert's last row
- `counting[0, n]`: n, for the experts' search for their tokens

The tables have a fixed length, and tokens past the last use no expert.
"""

import pypto

from pypto_moe.kernels.blocks import planning
from pypto_moe.kernels.blocks.rows import Rows, counted
from pypto_moe.kernels.jit import fixed, given, jit_options, known_at_launch, per_token
from pypto_moe.kernels.sizes import MAX_REDUCTION_ROWS, round_up


def _tile_rows(width: int) -> int:
    return min(1 << (8192 // round_up(width, 8)).bit_length() - 1, MAX_REDUCTION_ROWS)


def _tile(width: int) -> None:
    pypto.set_vec_tile_shapes(_tile_rows(width), round_up(width, 8))


def _uses(rows: Rows, columns: pypto.Tensor, experts: int) -> pypto.Tensor:
    """[tokens, experts + 1]: 1 where a token uses an expert, in however many slots.

    PyPTO 0.2.0 gives equal tiles of a `full` one buffer, and the chip scatters in place. So this must be one tile.
    """
    is_expert = planning.is_expert(experts)
    return pypto.mul(pypto.scatter(rows.full(experts + 1, 0.0), 1, columns, 1.0), is_expert)


@pypto.frontend.jit(**jit_options(blocks_in_flight=256))  # all trips, or the last would wait for the others
def experts_plan(
    topk_ids: per_token(),
    topk_weights: per_token(),
    expert_map: fixed(),
    hidden_states: per_token(),
    ranks: fixed(),
    slot_rows: fixed(),
    ends: fixed(),
    counting: fixed(),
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
        column = planning.expert_columns(rows, rows.load(topk_ids), expert_map, experts)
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
        counts = planning.in_whole_blocks(Rows(capacity - 1, 1, 1).load(rank), block)
        last = planning.totals_so_far(counts)
        _tile(max(experts + 1, top_k))
        row = pypto.add(rank, pypto.sub(last, counts))
        pypto.assemble(pypto.transpose(rank, 0, 1), [0, 0], ranks)
        pypto.assemble(pypto.cast(pypto.gather(row, 1, columns), pypto.DT_INT32), [0, 0], slot_rows)
        pypto.assemble(pypto.cast(last, pypto.DT_INT32), [0, 0], ends)

    for _ in pypto.loop(1):
        pypto.set_vec_tile_shapes(1, round_up(counting.shape[1], 8))
        pypto.assemble(pypto.add(counted(counting.shape[1]), 0.0), [0, 0], counting)

    if given(quantized) is not None:
        step = planning.quantized_at_once(capacity)
        for start in pypto.loop(0, num_tokens, step):
            planning.store_quantized(Rows.at(start, step, num_tokens), hidden_states, quantized, token_scale)
