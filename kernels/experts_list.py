"""The plan of `experts_sorted` for few tokens: one task sorts their slots by expert, and lists the result.

Each slot with a local expert gets one row of the sorted results. Each expert's rows are padded to whole blocks.
Every tensor of slots is one row here, token after token.

- `row_tokens[0, row]`: the token of that row
- `block_experts[0, block]`: the expert of that block, where blocks count from 1
- `slot_experts[0, slot]`: the slot's local expert
- `slot_rows` and `ends`: as in `experts_plan`

Padding has token 0 and expert 0.
"""

import pypto

from pypto_moe.kernels.blocks import planning
from pypto_moe.kernels.blocks.rows import ONE_ROW, Index, Rows, as_data, counted, to_fp32
from pypto_moe.kernels.jit import fixed, given, jit_options, known_at_launch, per_token, table
from pypto_moe.kernels.sizes import ALIGNMENT, MOST_LISTED_ROWS, round_up

KEY_STEP = 4096.0  # more than any count of slots, and small enough for the keys to be exact in fp32


def _one_tile() -> None:
    pypto.set_vec_tile_shapes(1, MOST_LISTED_ROWS)


def _floor(x: pypto.Tensor) -> pypto.Tensor:
    return pypto.cast(x, pypto.DT_INT32, pypto.CastMode.CAST_FLOOR)


def _exists(count: Index, position: pypto.Tensor) -> pypto.Tensor:
    """1 for the first `count` slots, and 0 for the others."""
    left = pypto.add(pypto.mul(position, -1.0), as_data(count, position.shape[1]))
    return pypto.minimum(pypto.maximum(left, 0.0), 1.0)


def _store_listed(values: pypto.Tensor, places: pypto.Tensor, target: pypto.Tensor, fraction: float) -> None:
    """Store each value's whole part at its place, and 0 elsewhere.

    PyPTO 0.2.0 gives equal tiles of a `full` one buffer, and the chip scatters in place. So each call fills its own
    with another `fraction`.
    """
    pypto.assemble(_floor(pypto.scatter(ONE_ROW.full(target.shape[1], fraction), 1, places, values)), [0, 0], target)


@pypto.frontend.jit(**jit_options(blocks_in_flight=64))
def experts_list(
    topk_ids: table(),
    expert_map: fixed(),
    hidden_states: per_token(),
    row_tokens: fixed(),
    block_experts: fixed(),
    slot_experts: fixed(),
    slot_rows: fixed(),
    ends: fixed(),
    quantized: per_token(),
    token_scale: per_token(),
    top_k: int,
    block: int,  # each expert gets a multiple of this many rows
):
    pypto.experimental.set_operation_options(combine_axis=False)
    slots = slot_rows.shape[1]
    experts = ends.shape[1] - 1
    for _ in pypto.loop(known_at_launch(pypto.min(topk_ids.shape[1], 1), topk_ids)):
        pypto.set_pass_options(sg_set_scope=1)
        _one_tile()
        # A slot past the last reads the first one's values, and then gets no expert.
        position = counted(slots)
        exists = _exists(topk_ids.shape[1], position)
        given_ids = pypto.view(topk_ids, [1, slots], [0, 0], valid_shape=[1, topk_ids.shape[1]])
        ids = pypto.gather(given_ids, 1, _floor(pypto.mul(position, exists)))
        column = pypto.mul(planning.expert_columns(ONE_ROW, ids, expert_map, experts), exists)
        pypto.assemble(planning.zero_based(column), [0, 0], slot_experts)

        # A slot's row is its position in sorted order, moved on by the padding of the experts before its own.
        counts = pypto.scatter(ONE_ROW.full(experts + 1, 0.0), 1, _floor(column), 1.0, reduce="add")
        is_expert = planning.is_expert(experts)
        padded = pypto.mul(planning.in_whole_blocks(counts, block), is_expert)
        padding = pypto.sub(padded, counts)
        last, padding_so_far = planning.totals_so_far(padded), planning.totals_so_far(padding)
        _one_tile()
        keys = pypto.sub(pypto.mul(column, -KEY_STEP), position)  # no two are equal, so any sort gives one order
        pypto.set_vec_tile_shapes(1, round_up(slots, ALIGNMENT))  # the chip sorts no tile as wide as the others
        negated, slot = pypto.topk(keys, slots, -1, True)
        _one_tile()
        in_order = to_fp32(_floor(pypto.mul(negated, -1 / KEY_STEP)))
        shift = pypto.gather(pypto.sub(padding_so_far, padding), 1, _floor(in_order))
        row = pypto.mul(pypto.add(pypto.add(position, shift), 1.0), pypto.minimum(in_order, 1.0))

        pypto.assemble(_floor(last), [0, 0], ends)
        _store_listed(row, slot, slot_rows, 0.25)
        _store_listed(pypto.div(pypto.add(to_fp32(slot), 0.5), float(top_k)), _floor(row), row_tokens, 0.5)
        _store_listed(pypto.maximum(pypto.sub(in_order, 1.0), 0.0), planning.blocks_of(row, block), block_experts, 0.75)

    if given(quantized) is not None:
        num_tokens, step = hidden_states.shape[0], planning.quantized_at_once(slots // top_k)
        for start in pypto.loop(0, num_tokens, step):
            planning.store_quantized(Rows.at(start, step, num_tokens), hidden_states, quantized, token_scale)
