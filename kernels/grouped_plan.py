"""Finds each output row's rows of x, for `grouped_matmul_finalize_routing`. An output row is called a token here.

The rows of x are sorted by token, a chunk at a time, and each token's are found in each chunk by a binary search.
A token's rows are numbered through all chunks. Those numbers are its slots.

- `ends[expert]`: where the expert's group of rows ends
- `order[chunk]`: the chunk's rows, sorted, and counted from 1. At `NO_ROW` it has a 0, which stands for "none"
- `slot_ends[chunk, token]`: how many rows the token has in this chunk and those before it
- `shifts[chunk, token]`: added to a slot that is in this chunk, it gives that slot's place in all of `order`

Rows after the last group, and those whose token is not in the output, are in no slot that is used.
"""

import pypto

from pypto_moe.kernels.blocks.rows import ONE_ROW, Index, Rows, as_data, cast, counted, row_of, running_sum, to_fp32
from pypto_moe.kernels.blocks.unpack import floor
from pypto_moe.kernels.jit import fixed, jit_options, known_at_launch, table
from pypto_moe.kernels.sizes import MAX_REDUCTION_ROWS, SEARCHED_TOKENS, SORTED_ROWS
from pypto_moe.kernels.tiling.problem import MAX_TOKENS

RADIX = 512
FAR = RADIX * RADIX - 1  # beyond any token


def _plus_multiple(row: pypto.Tensor, index: Index, step: int) -> pypto.Tensor:
    """row + index * step, where that product is at most a step or two beyond the most tokens."""
    return pypto.add(pypto.sub(row, float(step)), pypto.mul(as_data(index + 1, MAX_TOKENS // step + 2), float(step)))


def _is_positive(whole_numbers: pypto.Tensor) -> pypto.Tensor:
    """1 or 0."""
    return pypto.minimum(pypto.maximum(whole_numbers, 0.0), 1.0)


def _take(row: pypto.Tensor, places: pypto.Tensor) -> pypto.Tensor:
    return pypto.gather(row, 1, cast(places, pypto.DT_INT32))


def _clamped(group_list: pypto.Tensor) -> pypto.Tensor:
    return pypto.minimum(pypto.maximum(to_fp32(group_list), 0.0), 2.0**20)


def _total(group_list: pypto.Tensor, are_counts: bool) -> pypto.Tensor:
    """[1, 1]: where the last group ends. To wait for `ends` would cost a stage."""
    experts = group_list.shape[0]
    pypto.set_vec_tile_shapes(MAX_REDUCTION_ROWS, 8)
    if are_counts:
        return pypto.sum(_clamped(Rows(0, experts, experts).load_column(group_list, 0)), 0, True)
    return _clamped(Rows(experts - 1, 1, 1).load_column(group_list, 0))


def _tokens_of(
    chunk: Index, row_index: pypto.Tensor, words: int, total: pypto.Tensor, places: pypto.Tensor, rows: pypto.Tensor
) -> pypto.Tensor:
    """The token of each of a chunk's `rows`: -1 after the last group, and at most `FAR`."""
    length, size = row_index.shape[1], words * SORTED_ROWS
    start = chunk * size
    given = as_data(pypto.min(length // words - chunk * SORTED_ROWS, SORTED_ROWS), SORTED_ROWS)
    left = pypto.minimum(pypto.add(pypto.mul(places, -1.0), given), pypto.add(pypto.mul(rows, -1.0), total))
    exists = _is_positive(left)
    indices = pypto.view(row_index, [1, size], [0, start], valid_shape=[1, pypto.min(length - start, size)])
    low_words = to_fp32(_take(indices, pypto.mul(pypto.mul(places, float(words)), exists)))
    from_one = pypto.add(pypto.minimum(pypto.maximum(low_words, -1.0), float(FAR)), 1.0)
    return pypto.sub(pypto.mul(from_one, exists), 1.0)


def _falling_order(tokens: pypto.Tensor, places: pypto.Tensor) -> pypto.Tensor:
    """The places of the tokens, from the largest down. Equal ones keep their order.

    `topk` promises no order among equals, and fp32 cannot hold a token and its place. So this sorts by two digits in
    turn, each with its place.
    """

    def by(digits: pypto.Tensor) -> pypto.Tensor:
        return pypto.topk(pypto.sub(pypto.mul(digits, float(SORTED_ROWS)), places), SORTED_ROWS, -1, True)[1]

    high = floor(pypto.mul(tokens, 1 / RADIX))
    by_low = by(pypto.sub(tokens, pypto.mul(high, float(RADIX))))
    return _take(by_low, by(_take(high, by_low)))


def _count_above(falling: pypto.Tensor, bounds: pypto.Tensor) -> pypto.Tensor:
    """For each of the `bounds`, how many of the sorted tokens are greater."""
    count = pypto.mul(bounds, 0.0)
    for step in [*(SORTED_ROWS >> level for level in range(1, SORTED_ROWS.bit_length())), 1]:
        is_above = _is_positive(pypto.sub(_take(falling, pypto.add(count, step - 1.0)), bounds))
        count = pypto.add(count, pypto.mul(is_above, float(step)))
    return count


@pypto.frontend.jit(**jit_options(blocks_in_flight=32))
def grouped_plan(
    group_list: fixed(),  # [experts, 2] words
    row_index: table(),  # one row of words
    ends: fixed(),
    order: fixed(),
    slot_ends: table(),
    shifts: table(),
    are_counts: bool,
    words: int,  # of each index
):
    pypto.experimental.set_operation_options(combine_axis=False)
    num_chunks = known_at_launch(slot_ends.shape[0], group_list)
    for _ in pypto.loop(1):
        pypto.set_vec_tile_shapes(512, 8)
        totals = running_sum(_clamped(group_list), 0) if are_counts else _clamped(group_list)
        pypto.assemble(pypto.cast(totals, pypto.DT_INT32), [0, 0], ends)
        pypto.assemble(pypto.full([1, 8], 0, pypto.DT_INT32), [order.shape[0] - 1, 0], order)

    keys = pypto.tensor([order.shape[0], SORTED_ROWS], pypto.DT_FP32, "keys")
    for chunk in pypto.loop(num_chunks):
        pypto.set_pass_options(sg_set_scope=1)
        total = _total(group_list, are_counts)
        pypto.set_vec_tile_shapes(1, words * SORTED_ROWS)
        in_order = counted(SORTED_ROWS)
        own_rows = _plus_multiple(in_order, chunk, SORTED_ROWS)
        tokens = _tokens_of(chunk, row_index, words, total, in_order, own_rows)
        pypto.set_vec_tile_shapes(1, SORTED_ROWS)
        places = _falling_order(tokens, in_order)
        pypto.assemble(_take(tokens, places), [chunk, 0], keys)
        rows = pypto.add(_take(own_rows, places), 1.0)
        pypto.assemble(pypto.cast(rows, pypto.DT_INT32), [chunk, 0], order)

    for start in pypto.loop(0, slot_ends.shape[1], SEARCHED_TOKENS):
        earlier = pypto.tensor([1, SEARCHED_TOKENS], pypto.DT_FP32, "earlier")
        for chunk in pypto.loop(num_chunks):
            pypto.set_vec_tile_shapes(1, SORTED_ROWS)
            pypto.set_pass_options(sg_set_scope=1)
            tokens = _plus_multiple(counted(SEARCHED_TOKENS), start // SEARCHED_TOKENS, SEARCHED_TOKENS)
            bounds = _count_above(row_of(keys, chunk), pypto.concat([tokens, pypto.sub(tokens, 1.0)], 1))
            begin = ONE_ROW.columns(bounds, 0, SEARCHED_TOKENS)
            end = ONE_ROW.columns(bounds, SEARCHED_TOKENS, SEARCHED_TOKENS)
            if pypto.is_loop_begin(chunk):  # noqa: SIM108 - PyPTO branches only at a statement
                so_far = pypto.sub(end, begin)
            else:
                so_far = pypto.add(pypto.sub(end, begin), earlier)
            shift = _plus_multiple(pypto.sub(end, so_far), chunk, SORTED_ROWS)
            pypto.assemble(pypto.cast(so_far, pypto.DT_INT32), [chunk, start], slot_ends)
            pypto.assemble(shift, [chunk, start], shifts)
            earlier[:] = pypto.add(so_far, 0.0)
