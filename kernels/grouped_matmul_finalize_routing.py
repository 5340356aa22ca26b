"""A matmul for each expert's rows, then each output row as a weighted sum of those results.

`grouped_plan` says which rows each output row, or token, has. They are gathered and added in a fixed order, and no
token reads another's rows.
"""

import pypto

from pypto_moe.kernels.blocks.combine import Plan, first_sum, later_sum
from pypto_moe.kernels.blocks.experts import await_input, renamed
from pypto_moe.kernels.blocks.grouped import Int4, Weighted, int4_product, int8_product, store_repacked_product
from pypto_moe.kernels.blocks.linear import Stack
from pypto_moe.kernels.blocks.rows import Index, Rows, clamp, to_fp32
from pypto_moe.kernels.jit import can_combine, fixed, given, jit_options, keep_out_of_l2, per_token, table, weight
from pypto_moe.kernels.sizes import ALIGNMENT, SEARCHED_TOKENS
from pypto_moe.kernels.specs import W8A8
from pypto_moe.kernels.tiling.classes import GroupedTiling


def _span(begin: Index, end: Index, size: int, sizes: list[int]) -> tuple[Index, Index]:
    """The rows of a group that go in blocks of `size`. The last few take the least of the `sizes` that holds them."""
    rest = (end - begin) % sizes[-1]
    is_needed = rest > max((smaller for smaller in sizes if smaller < size), default=0)
    if size == sizes[-1]:
        return begin, end - rest + rest * is_needed
    return end - rest, end - rest + rest * is_needed * (rest <= size)


def _given_rows(rows: Rows, *columns: pypto.Tensor) -> list[pypto.Tensor]:
    return [rows.load(column) for column in columns if given(column) is not None]


def _plus_shared(sums: pypto.Tensor, tokens: Rows, shared: pypto.Tensor, begin: Index, weight: float) -> pypto.Tensor:
    own = Rows(tokens.start - begin, tokens.size, tokens.valid).load(shared)
    return pypto.add(sums, pypto.mul(to_fp32(own), weight))


@pypto.frontend.jit(**jit_options(blocks_in_flight=16, reads_values=True))
def grouped_matmul_finalize_routing(
    x: per_token(),
    w: weight(3),
    scale: fixed(),
    bias: fixed(),
    offset: fixed(),
    token_scale: per_token(),
    logit: per_token(),
    ends: fixed(),  # running totals as [experts, 2] words
    order: fixed(),  # as one row
    slot_ends: table(),
    shifts: table(),
    shared_input: per_token(),
    # PyPTO compiles again for each value of an int argument, but not for each length of a tensor. So the shared
    # input's offset comes as out[offset:], of which only the length is used.
    out_from_shared: per_token(),
    first_rows: fixed(1),  # int32 scratch: the rows in each token's first round of slots
    products: per_token(),  # fp32 scratch: a row of zeros, then one for each row of x
    out: per_token(),
    int4: bool,
    repacked: bool,  # by `repack_int4`
    shared_weight: float,
    tiling: GroupedTiling,
    none_cacheable: bool,
):
    pypto.experimental.set_operation_options(combine_axis=can_combine(w))
    keep_out_of_l2(none_cacheable, w)
    num_experts = w.shape[0]
    width = out.shape[1]
    stack = Stack.of(W8A8, w, scale)
    plan = Plan(order, slot_ends, shifts)
    num_rows = x.shape[0]
    low_words = pypto.tensor([width], pypto.DT_INT32, "low_words")  # where each int64 scale has its fp32 bits
    for _ in pypto.loop(1):
        await_input(ends[0, 0], products, 0)
        # PyPTO 0.2.0 gives a gather no address for part of an index from its own loop body. So this is made here.
        if int4 and not repacked:
            pypto.set_vec_tile_shapes(4096)
            low_words[:] = pypto.arange(0, 2 * width, 2)

    # Each size compiles the product again, which for int4 takes too long.
    sizes = [tiling.block] if int4 else [*range(ALIGNMENT, tiling.block, ALIGNMENT), tiling.block]
    for expert in pypto.loop(num_experts):
        begin = clamp(ends[pypto.max(expert - 1, 0), 0], 0, num_rows) * pypto.min(expert, 1)
        end = clamp(ends[expert, 0], begin, num_rows)
        for size in sizes:
            start, stop = _span(begin, end, size, sizes)
            for first in pypto.loop(start, stop, size):
                rows = Rows.at(first, size, end)
                operand = Weighted(rows.load(x), _given_rows(rows, logit, token_scale))
                results = Rows(first + 1, size, rows.valid)
                if int4:
                    groups = scale.shape[0] // num_experts
                    layer = Int4(stack.weight(expert), scale, given(bias), given(offset), expert, groups)
                    if repacked:
                        store_repacked_product(results, operand, layer, tiling, products)
                    else:
                        results.store(int4_product(rows, operand, layer, low_words, tiling), products)
                else:
                    results.store(int8_product(rows, operand, stack.expert(expert), tiling), products)

    # Most tokens need only one round of slots. Those rows are looked up while the cube works.
    for start in pypto.loop(0, slot_ends.shape[1], SEARCHED_TOKENS):
        plan.store_first_rows(start, SEARCHED_TOKENS, first_rows)

    rows_to_sum = renamed(products)
    # Three stretches of output rows: before, under and after the shared input.
    shared_begin = out.shape[0] - out_from_shared.shape[0]
    shared_end = shared_begin if given(shared_input) is None else shared_begin + shared_input.shape[0]
    for stretch in pypto.loop(3, submit_before_loop=True):
        low = shared_begin * (stretch == 1) + shared_end * (stretch == 2)
        high = shared_begin * (stretch == 0) + shared_end * (stretch == 1) + out.shape[0] * (stretch == 2)
        for start in pypto.loop(low, high, tiling.tokens):
            tokens = Rows.at(start, tiling.tokens, high)
            sums = pypto.tensor([tiling.tokens, width], pypto.DT_FP32, "sums")
            for done in pypto.loop(plan.rounds(tokens)):  # round 0 comes last, since most tokens have no other
                if pypto.is_loop_end(done):
                    total = first_sum(tokens, first_rows, rows_to_sum)
                    if done > 0:
                        total = pypto.add(total, Rows(0, tokens.size, tokens.valid).load(sums))
                    if given(shared_input) is not None:  # noqa: SIM102 - PyPTO branches only on a plain condition
                        if stretch == 1:
                            total = _plus_shared(total, tokens, shared_input, shared_begin, shared_weight)
                    tokens.store(total, out)
                else:
                    total = later_sum(tokens, plan, done + 1, rows_to_sum)
                    if done > 0:
                        total = pypto.add(total, sums)
                    sums[:] = total
