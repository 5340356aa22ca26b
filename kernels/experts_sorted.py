"""Routed experts for more than a few tokens: each expert runs once on its tokens, as a plan has laid them out.

After `experts_list`, a loop trip takes several blocks, whatever their experts, and leaves their scales to the final
sums. After `experts_plan`, a trip searches for the tokens of one block, and stores finished rows: with many tokens,
wider rows would cost the sums more than that stage does.
"""

from dataclasses import replace

import pypto

from pypto_moe.kernels.blocks.experts import await_input, renamed
from pypto_moe.kernels.blocks.ffn import Experts, Ffn
from pypto_moe.kernels.blocks.linear import Operand, Stack
from pypto_moe.kernels.blocks.results import Results, Slots, tokens_per_task
from pypto_moe.kernels.blocks.rows import Index, Rows, at_most, row_of, tile_rows
from pypto_moe.kernels.jit import can_combine, fixed, given, jit_options, keep_out_of_l2, per_token, scales, weight
from pypto_moe.kernels.sizes import COMBINE_BLOCK, GATHER_ROWS
from pypto_moe.kernels.specs import Activation, Format
from pypto_moe.kernels.tiling.blocks import Blocks
from pypto_moe.kernels.tiling.classes import FfnTiling

ONE_GATHERING_TASK = 2  # a scope. PyPTO would make one task of the search for tokens, and another of each gather


def _tokens_of(size: int, skipped: Index, ranks: pypto.Tensor, expert: Index, counting: pypto.Tensor) -> pypto.Tensor:
    """[size]: the expert's next tokens after its first `skipped`. Padding gets token 0.

    From its n-th token on, all tokens have a rank of at least n. So that token is found by counting them.
    """
    capacity, rows = ranks.shape[1], Rows(skipped, size, size)
    pypto.set_vec_tile_shapes(GATHER_ROWS, min(capacity, 1024))
    excess = pypto.sub(rows.repeat(row_of(ranks, expert + 1)), rows.load(counting))
    later = pypto.sum(pypto.minimum(pypto.maximum(excess, 0.0), 1.0), 1, False)
    pypto.set_vec_tile_shapes(GATHER_ROWS)
    index = pypto.mul(pypto.add(pypto.mul(later, -1.0), float(capacity)), pypto.minimum(later, 1.0))
    return pypto.cast(index, pypto.DT_INT32)


def _gathered(tokens: pypto.Tensor, capacity: int, hidden_states: pypto.Tensor, token_scale: pypto.Tensor) -> Operand:
    """These tokens' hidden states, with their scales if the plan has quantised them. This ends the scope."""
    tile_rows(GATHER_ROWS, hidden_states.shape[1])
    x = pypto.index_select(at_most(capacity, hidden_states), 0, tokens)
    scale = None if given(token_scale) is None else pypto.index_select(at_most(capacity, token_scale), 0, tokens)
    pypto.set_pass_options(sg_set_scope=-1)
    return Operand(x, scale)


def _listed(experts: Experts, block_experts: pypto.Tensor, first: Index, count: int, low: Index) -> list[Ffn]:
    """The experts of `count` blocks. `low` is the first expert whose weights are widened, if any are."""
    return [experts.at(expert, expert - low) for expert in (block_experts[0, first + block] for block in range(count))]


def _store_unscaled(
    ffns: list[Ffn], x: Operand, first: Index, size: int, results: pypto.Tensor, result_scales: pypto.Tensor
) -> None:
    """Run each expert on its block of `x`."""
    for number, ffn in enumerate(ffns):
        part, rows = Rows(number * size, size, size), Rows(first + number * size, size, size)
        ffn.store_unscaled(rows, x if len(ffns) == 1 else x.rows(part), results, result_scales)


def _store_sums(start: Index, count: int, size: int, results: Results, most_rows: int, out: pypto.Tensor) -> None:
    """Of `count` tokens, `size` to a task. `out` is [T, 1, H]."""
    pypto.set_pass_options(sg_set_scope=1)  # PyPTO would make a task of each gather
    scales = None if results.row_scales is None else at_most(most_rows, results.row_scales)
    gatherable = replace(results, rows=at_most(most_rows, results.rows), row_scales=scales)
    for token in (start + first for first in range(0, count, size)):
        for column, total in gatherable.sums(Rows(token, size, size), out.dtype):
            pypto.assemble(total, [token, 0, column], out)


def _for_a_trip(tiling: FfnTiling, blocks: Blocks) -> FfnTiling:
    """The like tiles of all a trip's blocks are one task."""
    cube_merge, vector_merge = tiling.cube_merge * blocks.tiles_per_task, tiling.vector_merge * blocks.per_trip
    return replace(tiling, cube_merge=cube_merge, vector_merge=vector_merge)


@pypto.frontend.jit(**jit_options(blocks_in_flight=32, reads_values=True))
def experts_sorted(
    hidden_states: per_token(),
    w13: weight(3),
    w13_scale: fixed(),
    w2: weight(3),
    w2_scale: fixed(),
    w13_smooth: fixed(),
    w2_smooth: fixed(),
    token_scale: per_token(),  # given if the plan has quantised the hidden states
    counting: fixed(),  # these two after `experts_plan`: a column of 0, 1, 2 and so on
    ranks: fixed(),
    row_tokens: scales(),  # these three after `experts_list`. This one has one axis, and two when it is absent
    block_experts: fixed(),
    slot_experts: fixed(),
    slot_rows: fixed(),
    ends: fixed(),
    slot_weights: per_token(3),  # [T, K, 1]
    w13_wide: fixed(),  # 16-bit scratch, for weights that the cube cannot read: room for those of a few experts
    w2_wide: fixed(),
    results: per_token(),  # scratch: the sorted rows
    result_scales: per_token(),  # scratch: their scales, if those are left to the sums
    out: per_token(3),  # [T, 1, H]
    format: Format,
    activation: Activation,
    transposed: tuple[bool, bool],
    blocks: Blocks,
    tiling: FfnTiling,
    none_cacheable: bool,
):
    pypto.experimental.set_operation_options(combine_axis=can_combine(w2))
    keep_out_of_l2(none_cacheable, w13, w2)
    num_tokens = hidden_states.shape[0]
    capacity, size = blocks.capacity, blocks.size
    up = Stack.of(format, w13, w13_scale, w13_smooth, transposed[0], w13_wide)
    down = Stack.of(format, w2, w2_scale, w2_smooth, transposed[1], w2_wide)
    experts = Experts(up, activation, down, _for_a_trip(tiling, blocks), out.dtype)
    for _ in pypto.loop(1):
        await_input(ends[0, 0], results, 0)
        if given(result_scales) is not None:
            await_input(ends[0, 0], result_scales, 0)

    # A batch widens its weights over those of the batch before it, so each of the two steps waits for the other.
    batch, widens = up.batch(w13.shape[0]), format.needs_widening
    for low in pypto.loop(0, w13.shape[0], batch):
        high = pypto.min(low + batch, w13.shape[0])
        if widens:
            for expert in pypto.loop(low, high, submit_before_loop=True):
                for layer in [up, down]:
                    for first in pypto.loop(0, layer.height * (ends[0, expert + 1] > ends[0, expert]), layer.strip):
                        layer.widen(expert, expert - low, first)

        if blocks.is_listed:
            step = size * blocks.per_trip
            for skipped in pypto.loop(ends[0, low], ends[0, high], step, submit_before_loop=widens):
                pypto.set_pass_options(sg_set_scope=ONE_GATHERING_TASK)
                pypto.set_vec_tile_shapes(GATHER_ROWS)
                x = _gathered(pypto.view(row_tokens, [step], [skipped + 1]), capacity, hidden_states, token_scale)
                ffns = _listed(experts, block_experts, skipped // size + 1, blocks.per_trip, low)
                _store_unscaled(ffns, x, skipped + 1, size, results, result_scales)
        else:
            for expert in pypto.loop(low, high, submit_before_loop=widens):
                begin = ends[0, expert] + 1
                for first in pypto.loop(begin, ends[0, expert + 1] + 1, size):
                    rows, ffn = Rows(first, size, size), experts.at(expert, expert - low)
                    pypto.set_pass_options(sg_set_scope=ONE_GATHERING_TASK)
                    tokens = _tokens_of(size, first - begin, ranks, expert, counting)
                    x = _gathered(tokens, capacity, hidden_states, token_scale)
                    rows.store(ffn.apply(rows, ffn.prepared(x), results.dtype), results)

    rows_to_sum = renamed(results)
    row_scales = None if given(result_scales) is None else renamed(result_scales)
    slots = Slots(slot_rows, slot_experts, slot_weights, keeps_dropped_weights=blocks.is_listed)
    sorted_rows = Results(slots, rows_to_sum, row_scales, down.scales if blocks.is_listed else None)
    # Whole blocks, then single tokens: a gather's index must have no padding.
    in_blocks = 0 if blocks.is_listed else num_tokens - num_tokens % COMBINE_BLOCK
    if not blocks.is_listed:
        for start in pypto.loop(0, in_blocks, COMBINE_BLOCK, submit_before_loop=True):
            _store_sums(start, COMBINE_BLOCK, tokens_per_task(slot_rows.shape[1]), sorted_rows, blocks.most_rows, out)
    for start in pypto.loop(in_blocks, num_tokens, submit_before_loop=blocks.is_listed):
        _store_sums(start, 1, 1, sorted_rows, blocks.most_rows, out)
