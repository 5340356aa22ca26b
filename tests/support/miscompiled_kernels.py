"""Kernels whose generated code is at fault, or that tests damage. In each, the last tensor is the output."""

import pypto

from pypto_moe.kernels.jit import fixed, jit_options, per_token, weight

FP32 = pypto.DT_FP32


@pypto.frontend.jit(**jit_options(blocks_in_flight=4))
def adds_one(x: per_token(), out: per_token(), rows: int, column: int):
    """Reads and writes the first `rows` rows, whatever the tensors have. The result starts at `column`."""
    for _ in pypto.loop(1):
        pypto.set_vec_tile_shapes(rows, 64)
        tile = pypto.view(x, [rows, 64], [0, 0], valid_shape=[rows, 64])
        pypto.assemble(pypto.add(tile, 1.0), [0, column], out)


@pypto.frontend.jit(**jit_options(blocks_in_flight=4))
def adds_scratch(x: fixed(), scratch: fixed(), out: fixed()):
    for _ in pypto.loop(1):
        pypto.set_vec_tile_shapes(8, 64)
        pypto.assemble(pypto.add(x, scratch), [0, 0], out)


@pypto.frontend.jit(**jit_options(blocks_in_flight=4))
def converts(x: fixed(), root: fixed(), logarithm: fixed(), half: fixed(), bfloat: fixed(), variant: int):
    """`variant` changes nothing, but makes PyPTO generate the code again."""
    for _ in pypto.loop(1):
        pypto.set_vec_tile_shapes(32, 128)
        pypto.assemble(pypto.sqrt(x), [0, 0], root)
        pypto.assemble(pypto.log(x), [0, 0], logarithm)
        pypto.assemble(pypto.cast(pypto.cast(x, pypto.DT_FP16), FP32), [0, 0], half)
        pypto.assemble(pypto.cast(x, pypto.DT_BF16), [0, 0], bfloat)


@pypto.frontend.jit(**jit_options(blocks_in_flight=4))
def multiplies_a_block(x: per_token(), w: weight(), out: per_token()):
    """PyPTO 0.2.0 loads all 32 rows, however few are valid."""
    for _ in pypto.loop(1):
        pypto.set_cube_tile_shapes([32, 32], [64, 64], [64, 64])
        block = pypto.view(x, [32, 64], [0, 0], valid_shape=[x.shape[0], 64])
        pypto.assemble(pypto.matmul(block, w, FP32), [0, 0], out)


@pypto.frontend.jit(**jit_options(blocks_in_flight=4))
def gathers_by_part_of_an_index(x: fixed(), positions: fixed(), out: weight(3)):
    """PyPTO 0.2.0 gives the gather no address for its half of the index."""
    for _ in pypto.loop(1):
        pypto.set_vec_tile_shapes(1, 16)
        index = pypto.cast(positions, pypto.DT_INT32)
        pypto.set_vec_tile_shapes(1, 8, 64)
        pypto.assemble(pypto.index_select(x, 0, index), [0, 0, 0], out)


@pypto.frontend.jit(**jit_options(blocks_in_flight=4))
def scatters_into_equal_tiles(columns: fixed(), out: fixed()):
    """PyPTO 0.2.0 and 9.2 give both tiles of zeros one buffer."""
    for _ in pypto.loop(1):
        pypto.set_vec_tile_shapes(8, 64)
        pypto.set_pass_options(sg_set_scope=1)  # one task makes both
        marks = pypto.scatter(pypto.full([16, 64], 0.0, FP32), 1, columns, 1.0)
        pypto.assemble(pypto.sum(marks, 0, True), [0, 0], out)
        pypto.set_pass_options(sg_set_scope=-1)


@pypto.frontend.jit(**jit_options(blocks_in_flight=4))
def divides_by_a_column(x: fixed(), out: fixed(), reduced_rows: int, divided_rows: int):
    """PyPTO miscompiles it for tiles of 4 x 16, and where it divides fewer rows at a time than it has reduced."""
    pypto.experimental.set_operation_options(combine_axis=True)
    for _ in pypto.loop(1):
        pypto.set_pass_options(sg_set_scope=1)
        pypto.set_vec_tile_shapes(reduced_rows, 64)
        powers = pypto.exp(x)
        sums = pypto.sum(powers, -1, True)
        pypto.set_vec_tile_shapes(divided_rows, 64)
        pypto.assemble(pypto.div(powers, sums), [0, 0], out)


@pypto.frontend.jit(**jit_options(blocks_in_flight=4))
def weights_what_it_gathers(x: fixed(), index: fixed(), weights: weight(3), out: weight(3)):
    """PyPTO 0.2.0 holds a flag for one gather while it broadcasts the weights of another."""
    pypto.experimental.set_operation_options(combine_axis=False)
    for _ in pypto.loop(1):
        pypto.set_pass_options(sg_set_scope=1)
        pypto.set_vec_tile_shapes(2, 8, 8)
        shared = pypto.add(weights, 0.0)
        pypto.set_vec_tile_shapes(1, 8, 1280)
        pypto.assemble(pypto.mul(pypto.cast(pypto.index_select(x, 0, index), FP32), shared), [0, 0, 0], out)


@pypto.frontend.jit(**jit_options(blocks_in_flight=4))
def scatters_many_tiles(zeros: fixed(), columns: fixed(), out: fixed()):
    """The running sum makes one task of 16 scatters, and PyPTO 0.2.0 hands out the flag that they use themselves."""
    for _ in pypto.loop(1):
        pypto.set_vec_tile_shapes(128, 16)
        marks = pypto.mul(pypto.scatter(zeros, 1, columns, 1.0), pypto.unsqueeze(pypto.arange(0.0, 9.0, 1.0), 0))
        pypto.assemble(pypto.cumsum(marks, 0), [0, 0], out)


def _block(source):
    return pypto.view(source, [16, source.shape[1]], [0, 0], valid_shape=[source.shape[0], source.shape[1]])


@pypto.frontend.jit(**jit_options(blocks_in_flight=4))
def sums_one_column(x: per_token(), index: per_token(), out: per_token()):
    """PyPTO lays the gathered column out as a row, so the sum runs across the rows of x."""
    pypto.experimental.set_operation_options(combine_axis=True)
    for _ in pypto.loop(1):
        pypto.set_vec_tile_shapes(16, 32)
        pypto.assemble(pypto.sum(pypto.gather(_block(x), 1, _block(index)), -1, True), [0, 0], out)


@pypto.frontend.jit(**jit_options(blocks_in_flight=4))
def divides_two_columns(x: per_token(), out: per_token()):
    """With at most 8 rows, the second tile is empty."""
    pypto.experimental.set_operation_options(combine_axis=True)
    for _ in pypto.loop(1):
        pypto.set_vec_tile_shapes(8, 64)
        pypto.assemble(pypto.div(pypto.sum(_block(x), -1, True), pypto.amax(_block(x), -1, True)), [0, 0], out)


@pypto.frontend.jit(**jit_options(blocks_in_flight=4))
def copies_a_tall_tile(x: fixed(), out: fixed()):
    for _ in pypto.loop(1):
        pypto.set_vec_tile_shapes(x.shape[0], 8)
        pypto.assemble(pypto.add(x, 1.0), [0, 0], out)


@pypto.frontend.jit(**jit_options(blocks_in_flight=4))
def gathers_one_column(x: fixed(), index: fixed(), out: fixed()):
    pypto.experimental.set_operation_options(combine_axis=True)
    for _ in pypto.loop(1):
        pypto.set_vec_tile_shapes(16, 8, 8)
        column = pypto.reshape(pypto.index_select(x, 0, index), [16, 1])
        pypto.set_vec_tile_shapes(16, 8)
        pypto.assemble(pypto.add(column, 1.0), [0, 0], out)


@pypto.frontend.jit(**jit_options(blocks_in_flight=4))
def picks_rows_by_value(x: fixed(), ids: fixed(), out: fixed()):
    """Three tasks differ only in what they add to the value that they read. PyPTO 0.2.0 gives all the code of one."""
    for _ in pypto.loop(1):
        pypto.set_vec_tile_shapes(1, 64)
        first = pypto.cast(ids, pypto.DT_INT32)[0, 0]
        for step in (1, 2, 3):
            pypto.assemble(pypto.add(pypto.view(x, [1, 64], [first + step, 0]), 1.0), [step - 1, 0], out)
