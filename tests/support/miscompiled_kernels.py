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
    """PyPTO 0.2.0 gives both tiles of zeros one buffer."""
    for _ in pypto.loop(1):
        pypto.set_vec_tile_shapes(8, 64)
        pypto.set_pass_options(sg_set_scope=1)  # one task makes both
        marks = pypto.scatter(pypto.full([16, 64], 0.0, FP32), 1, columns, 1.0)
        pypto.assemble(pypto.sum(marks, 0, True), [0, 0], out)
        pypto.set_pass_options(sg_set_scope=-1)
