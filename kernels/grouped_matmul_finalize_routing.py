"""A matmul for each expert's rows, then each output row as a weighted sum of those results.

The sum is a matmul too, with a matrix that holds each row's weight in its token's column. That takes any number
of rows for a token, adds in a fixed order, and has nowhere to put a row whose index is out of range.
"""

import pypto

from pypto_moe.kernels.blocks.experts import await_input
from pypto_moe.kernels.blocks.grouped import int4_product, int8_product
from pypto_moe.kernels.blocks.linear import Stack
from pypto_moe.kernels.blocks.matmul import set_cube_tiles
from pypto_moe.kernels.blocks.rows import Index, Rows, clamp, tile_rows, to_fp32
from pypto_moe.kernels.jit import fixed, given, jit_options, per_token, weight
from pypto_moe.kernels.sizes import VECTOR_ELEMENTS, ceil_div
from pypto_moe.kernels.specs import W8A8
from pypto_moe.kernels.tiling.classes import GroupedTiling


def _weights_by_token(
    rows: Rows,
    tokens: Rows,
    row_index: pypto.Tensor,
    logit: pypto.Tensor,
    token_scale: pypto.Tensor,
    counting: pypto.Tensor,
    num_rows: Index,
) -> pypto.Tensor:
    """[rows, tokens]: each row's weight in the column of its token, and zero elsewhere."""
    # A loop of no trips would leave the output unwritten. So with every group empty it makes one, over a row that
    # must not count, and takes its token numbers from the end of `counting`: -0.5, which equals no row's index.
    first = pypto.max(tokens.start, (counting.shape[1] - tokens.size) * (num_rows == 0))
    shape, valid = [rows.size, tokens.size], [rows.valid, tokens.valid]
    numbers = pypto.view(counting, [1, tokens.size], [0, first], valid_shape=[1, tokens.valid])
    columns = pypto.expand_clone(numbers, shape, valid_shape=valid)
    distance = pypto.abs(pypto.sub(columns, to_fp32(rows.load_column(row_index, 0))))
    weights = pypto.full(shape, 1.0, pypto.DT_FP32, valid_shape=valid)
    if given(logit) is not None:
        weights = pypto.mul(weights, rows.load(logit))
    if given(token_scale) is not None:
        weights = pypto.mul(weights, rows.load(token_scale))
    return pypto.where(pypto.ge(distance, 0.25), 0.0, weights)


def _copy(part: pypto.Tensor) -> pypto.Tensor:
    """In PyPTO, `sums[:] = part` moves `part`, which the loop's other branches read too. Adding 0 makes a copy."""
    return pypto.add(part, 0.0)


def _plus_shared(sums: pypto.Tensor, tokens: Rows, shared: pypto.Tensor, begin: Index, weight: float) -> pypto.Tensor:
    if given(shared) is None:
        return _copy(sums)
    own = Rows(tokens.start - begin, tokens.size, tokens.valid).load(shared)
    return pypto.add(sums, pypto.mul(to_fp32(own), weight))


@pypto.frontend.jit(**jit_options(blocks_in_flight=16, reads_values=True))
def grouped_matmul_finalize_routing(
    x: per_token(),
    w: weight(3),
    ends: fixed(),  # running totals as [experts, 2] words
    scale: fixed(),
    bias: fixed(),
    offset: fixed(),
    token_scale: per_token(),
    logit: per_token(),
    row_index: per_token(),
    shared_input: per_token(),
    # PyPTO compiles again for each value of an int argument, but not for each length of a tensor. So the shared
    # input's offset comes as out[offset:], of which only the length is used.
    out_from_shared: per_token(),
    counting: fixed(),  # 0, 1, 2 and so on
    products: per_token(),  # fp32 scratch: a row for each row of x, and a spare one
    out: per_token(),
    int4: bool,
    shared_weight: float,
    tiling: GroupedTiling,
):
    pypto.experimental.set_operation_options(combine_axis=True)
    num_experts = w.shape[0]
    width = out.shape[1]
    stack = Stack.of(W8A8, w, scale)
    num_rows = clamp(ends[num_experts - 1, 0], 0, x.shape[0])
    low_words = pypto.tensor([width], pypto.DT_INT32, "low_words")  # where each int64 scale has its fp32 bits
    for _ in pypto.loop(1):
        await_input(ends[0, 0], products, num_rows)
        # PyPTO 0.2.0 gives a gather no address for part of an index from its own loop body. So this is made here.
        if int4:
            pypto.set_vec_tile_shapes(4096)
            low_words[:] = pypto.arange(0, 2 * width, 2)

    for expert in pypto.loop(num_experts):
        begin = clamp(ends[pypto.max(expert - 1, 0), 0], 0, num_rows) * pypto.min(expert, 1)
        end = clamp(ends[expert, 0], begin, num_rows)
        for first in pypto.loop(begin, end, tiling.block):
            rows = Rows.at(first, tiling.block, end)
            tile_rows(1, x.shape[1])
            if int4:
                groups = scale.shape[0] // num_experts
                packed = stack.weight(expert)
                product = int4_product(
                    rows, rows.load(x), packed, scale, low_words, bias, offset, expert, groups, tiling
                )
                rows.store(product, products)
            else:
                rows.store(int8_product(rows, rows.load(x), stack.expert(expert), tiling), products)

    # Three stretches of output rows: before, under and after the shared input.
    shared_begin = out.shape[0] - out_from_shared.shape[0]
    shared_end = shared_begin if given(shared_input) is None else shared_begin + shared_input.shape[0]
    last_row = pypto.max(num_rows, 1)
    for stretch in pypto.loop(3, submit_before_loop=True):
        low = shared_begin * (stretch == 1) + shared_end * (stretch == 2)
        high = shared_begin * (stretch == 0) + shared_end * (stretch == 1) + out.shape[0] * (stretch == 2)
        for start in pypto.loop(low, high, tiling.tokens):
            tokens = Rows.at(start, tiling.tokens, high)
            sums = pypto.tensor([tiling.tokens, width], pypto.DT_FP32, "sums")
            for chunk in pypto.loop(0, last_row, tiling.chunk):
                rows = Rows.at(chunk, tiling.chunk, last_row)
                load = tiling.combine.k  # few tasks, since every matmul task waits for each, and none across two loads
                pypto.set_vec_tile_shapes(load // ceil_div(load * tiling.tokens, VECTOR_ELEMENTS), tiling.tokens)
                weights = _weights_by_token(rows, tokens, row_index, logit, token_scale, counting, num_rows)
                set_cube_tiles(tiling.combine, pypto.DT_FP32)
                part = pypto.matmul(weights, rows.load(products), pypto.DT_FP32, a_trans=True)
                pypto.set_pass_options(vec_nbuffer_setting={-1: 2})
                pypto.set_vec_tile_shapes(tiling.tokens // 2, tiling.combine.n)
                if pypto.is_loop_begin(chunk):
                    if stretch == 1:
                        sums[:] = _plus_shared(part, tokens, shared_input, shared_begin, shared_weight)
                    else:
                        sums[:] = _copy(part)
                else:
                    sums[:] = pypto.add(part, Rows(0, tokens.size, tokens.valid).load(sums))
                if pypto.is_loop_end(chunk):
                    tokens.store(sums, out)
