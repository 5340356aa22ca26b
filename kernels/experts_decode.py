"""Routed experts for a few tokens: each slot runs its expert, with no plan and no sorting."""

import pypto

from pypto_moe.kernels.blocks.experts import add_in_order, await_input, result_dtype
from pypto_moe.kernels.blocks.ffn import Experts
from pypto_moe.kernels.blocks.linear import Stack
from pypto_moe.kernels.blocks.rows import ONE_ROW, Index, Rows, clamp, row_of, tile_rows, to_fp32
from pypto_moe.kernels.jit import (
    across_inputs,
    can_combine,
    fixed,
    given,
    jit_options,
    keep_out_of_l2,
    per_token,
    weight,
)
from pypto_moe.kernels.sizes import ceil_div, tile_columns
from pypto_moe.kernels.specs import Activation, Format
from pypto_moe.kernels.tiling.classes import FfnTiling
from pypto_moe.kernels.tiling.problem import MAX_TOKENS

SUMMED_ELEMENTS = 16 * 1024  # of a tile of slots


def _local_expert(expert_id: pypto.SymbolicScalar, expert_map: pypto.Tensor, experts: int) -> tuple[Index, Index]:
    """An index that is always in range, and how far the id or its map entry was from being in range."""
    has_map = given(expert_map) is not None
    known = clamp(expert_id, 0, (expert_map.shape[1] if has_map else experts) - 1)
    mapped = expert_map[0, known] if has_map else known
    local = clamp(mapped, 0, experts - 1)
    return local, (known != expert_id) + (local != mapped)


def _store_sum(slots: pypto.Tensor, token: Index, out: pypto.Tensor) -> None:
    """Each task loads some columns of all the token's slots at once, and adds them in order."""
    top_k, hidden = slots.shape
    half = ceil_div(hidden, 2)  # with more than two tasks, PyPTO would put one of its own before them
    step = tile_columns(half, SUMMED_ELEMENTS // top_k)
    pypto.set_pass_options(vec_nbuffer_setting=across_inputs(ceil_div(half, step)))
    pypto.set_vec_tile_shapes(top_k, step)
    for first in range(0, hidden, step):
        width = min(step, hidden - first)
        # Without this copy, PyPTO would load each row on its own.
        part = pypto.add(pypto.view(slots, [top_k, width], [0, first]), 0.0)
        total = add_in_order([row_of(part, slot) for slot in range(top_k)])
        pypto.assemble(pypto.cast(total, out.dtype), [token, first], out)


@pypto.frontend.jit(**jit_options(blocks_in_flight=64, reads_values=True))
def experts_decode(
    hidden_states: per_token(),
    w13: weight(3),
    w13_scale: fixed(),
    w2: weight(3),
    w2_scale: fixed(),
    w13_smooth: fixed(),
    w2_smooth: fixed(),
    topk_weights: per_token(),
    topk_ids: per_token(),
    expert_map: fixed(),
    w13_wide: fixed(),  # 16-bit scratch, for weights that the cube cannot read: room for those of a few slots
    w2_wide: fixed(),
    slot_results: per_token(),  # fp32 scratch: a row for each slot, and a spare one
    out: per_token(),
    format: Format,
    activation: Activation,
    transposed: tuple[bool, bool],
    tiling: FfnTiling,
    none_cacheable: bool,
):
    pypto.experimental.set_operation_options(combine_axis=can_combine(w2))
    keep_out_of_l2(none_cacheable, w13, w2)
    num_tokens = hidden_states.shape[0]
    hidden = hidden_states.shape[1]
    top_k = topk_ids.shape[1]
    up = Stack.of(format, w13, w13_scale, w13_smooth, transposed[0], w13_wide)
    down = Stack.of(format, w2, w2_scale, w2_smooth, transposed[1], w2_wide)
    experts = Experts(up, activation, down, tiling, out.dtype)
    for _ in pypto.loop(1):
        await_input(topk_ids[0, 0], slot_results, num_tokens * top_k)

    # A batch widens its weights over those of the batch before it, so each of the two steps waits for the other.
    batch, widens = up.batch(MAX_TOKENS), format.needs_widening
    for begin in pypto.loop(0, num_tokens * top_k, batch):
        end = pypto.min(begin + batch, num_tokens * top_k)
        if widens:
            for slot in pypto.loop(begin, end, submit_before_loop=True):
                expert, misses = _local_expert(topk_ids[slot // top_k, slot % top_k], expert_map, w13.shape[0])
                for layer in [up, down]:
                    for first in pypto.loop(0, layer.height * (misses == 0), layer.strip):
                        layer.widen(expert, slot - begin, first)

        for slot in pypto.loop(begin, end, submit_before_loop=widens):
            token, place = slot // top_k, slot - begin
            expert, misses = _local_expert(topk_ids[token, slot % top_k], expert_map, w13.shape[0])
            tile_rows(1, hidden)
            if misses == 0:
                x = to_fp32(row_of(hidden_states, token))
                rounded = to_fp32(experts.at(expert, place).apply(ONE_ROW, x, result_dtype(out.dtype)))
                slot_weight = pypto.view(topk_weights, [1, 1], [token, slot % top_k])
                pypto.assemble(pypto.mul(rounded, slot_weight), [slot, 0], slot_results)
            else:
                pypto.assemble(ONE_ROW.full(hidden, 0.0), [slot, 0], slot_results)

    for row in pypto.loop(num_tokens, submit_before_loop=True):
        _store_sum(Rows(row * top_k, top_k, top_k).load(slot_results), row, out)
