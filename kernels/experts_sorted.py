"""Routed experts for many tokens: each expert runs once on its tokens, as laid out by `experts_plan`."""

import pypto

from pypto_moe.kernels.blocks.experts import add_in_order, await_input
from pypto_moe.kernels.blocks.ffn import Ffn
from pypto_moe.kernels.blocks.linear import Operand, Stack
from pypto_moe.kernels.blocks.rows import Index, Rows, row_of, tile_rows, to_fp32
from pypto_moe.kernels.jit import can_combine, fixed, given, jit_options, per_token, weight
from pypto_moe.kernels.sizes import (
    ALIGNMENT,
    COMBINE_BLOCK,
    VECTOR_ELEMENTS,
    round_up,
    tile_columns,
)
from pypto_moe.kernels.specs import Activation, Format
from pypto_moe.kernels.tiling.classes import FfnTiling

COMBINE_TASK_ROWS = 2
# PyPTO 0.2.0 gives a gather no address for part of an index tile from its own loop body. So the index and the gather
# both have tiles of this many rows, the fewest that fill 32 bytes.
GATHER_ROWS = 8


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


def _at_most(rows: int, source: pypto.Tensor) -> pypto.Tensor:
    """A gather's source needs a fixed shape."""
    return Rows(0, rows, source.shape[0]).load(source)


def _gathered(
    tiling: FfnTiling,
    skipped: Index,
    expert: Index,
    ranks: pypto.Tensor,
    counting: pypto.Tensor,
    hidden_states: pypto.Tensor,
    token_scale: pypto.Tensor,
) -> pypto.Tensor | Operand:
    """The next block of an expert's tokens: as the plan quantised them, or else in fp32."""
    capacity, hidden = ranks.shape[1], hidden_states.shape[1]
    pypto.set_pass_options(sg_set_scope=2)  # PyPTO would make one task of the search and another of each gather
    tokens = _tokens_of(tiling.block, skipped, ranks, expert, counting)
    tile_rows(GATHER_ROWS, hidden)
    x = pypto.index_select(_at_most(capacity, hidden_states), 0, tokens)
    scale = None if given(token_scale) is None else pypto.index_select(_at_most(capacity, token_scale), 0, tokens)
    pypto.set_pass_options(sg_set_scope=-1)
    tile_rows(tiling.quant_rows, hidden)
    return to_fp32(x) if scale is None else Operand(x, scale)


def _combine(
    tokens: Rows, results: pypto.Tensor, slot_rows: pypto.Tensor, slot_weights: pypto.Tensor, out: pypto.Tensor
) -> None:
    """Weight the results of a few tokens, and add each token's in slot order."""
    size, top_k, hidden = tokens.size, slot_rows.shape[1], results.shape[1]
    step = min(tile_columns(hidden, VECTOR_ELEMENTS // (size * top_k)), hidden)
    pypto.set_vec_tile_shapes(size, top_k, round_up(step, ALIGNMENT))
    # A broadcast along rows takes a pipe flag that PyPTO also hands to gathers, and a flag that is set twice can hang
    # the core. So these tokens, which are one task, share one broadcast, and it comes before all else.
    weights = pypto.view(slot_weights, [size, top_k, 1], [tokens.start, 0, 0], valid_shape=[size, top_k, 1])
    wide_weights = pypto.expand_clone(weights, [size, top_k, step], valid_shape=[size, top_k, step])
    gathered = to_fp32(pypto.index_select(results, 0, tokens.load(slot_rows)))
    for first in range(0, hidden, step):
        width = min(step, hidden - first)
        shape = [size, top_k, width]
        weighted = pypto.mul(pypto.view(wide_weights, shape, [0, 0, 0]), pypto.view(gathered, shape, [0, 0, first]))
        total = add_in_order([pypto.view(weighted, [size, 1, width], [0, slot, 0]) for slot in range(top_k)])
        pypto.assemble(pypto.cast(total, out.dtype), [tokens.start, 0, first], out)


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
    counting: fixed(),  # a column of 0, 1, 2 and so on
    ranks: fixed(),
    slot_rows: per_token(),
    ends: fixed(),
    slot_weights: per_token(3),  # [T, K, 1]
    w13_wide: fixed(),  # 16-bit scratch, for weights that the cube cannot read: room for those of a few experts
    w2_wide: fixed(),
    results: per_token(),  # scratch: the sorted rows
    out: per_token(3),  # [T, 1, H]
    format: Format,
    activation: Activation,
    transposed: tuple[bool, bool],
    tiling: FfnTiling,
):
    pypto.experimental.set_operation_options(combine_axis=can_combine(w2))
    num_tokens = hidden_states.shape[0]
    capacity = ranks.shape[1]
    up = Stack.of(format, w13, w13_scale, w13_smooth, transposed[0], w13_wide)
    down = Stack.of(format, w2, w2_scale, w2_smooth, transposed[1], w2_wide)
    for _ in pypto.loop(1):
        await_input(ends[0, 0], results, 0)

    # A batch widens its weights over those of the batch before it, so each of the two steps waits for the other.
    batch, widens = up.batch(w13.shape[0]), not format.allows_nz
    for low in pypto.loop(0, w13.shape[0], batch):
        high = pypto.min(low + batch, w13.shape[0])
        if widens:
            for expert in pypto.loop(low, high, submit_before_loop=True):
                for layer in [up, down]:
                    for first in pypto.loop(0, layer.height * (ends[0, expert + 1] > ends[0, expert]), layer.strip):
                        layer.widen(expert, expert - low, first)

        for expert in pypto.loop(low, high, submit_before_loop=widens):
            begin, place = ends[0, expert] + 1, expert - low
            for first in pypto.loop(begin, ends[0, expert + 1] + 1, tiling.block):
                rows = Rows(first, tiling.block, tiling.block)
                ffn = Ffn(up.expert(expert, place), activation, down.expert(expert, place), tiling, out.dtype)
                x = _gathered(tiling, first - begin, expert, ranks, counting, hidden_states, token_scale)
                rows.store(ffn.apply(rows, x, results.dtype), results)

    most_rows = 1 + capacity * slot_rows.shape[1] + (ranks.shape[0] - 1) * tiling.block
    # Whole blocks, then single tokens: a gather's index must have no padding.
    in_blocks = num_tokens - num_tokens % COMBINE_BLOCK
    for start in pypto.loop(0, in_blocks, COMBINE_BLOCK, submit_before_loop=True):
        pypto.set_pass_options(sg_set_scope=1)  # PyPTO would make a task of each gather
        source = _at_most(most_rows, results)  # once, since the interpreter allocates each such view in full
        for first in range(0, COMBINE_BLOCK, COMBINE_TASK_ROWS):
            tokens = Rows(start + first, COMBINE_TASK_ROWS, COMBINE_TASK_ROWS)
            _combine(tokens, source, slot_rows, slot_weights, out)
    for start in pypto.loop(in_blocks, num_tokens):
        pypto.set_pass_options(sg_set_scope=1)
        _combine(Rows(start, 1, 1), _at_most(most_rows, results), slot_rows, slot_weights, out)
