"""The least that a kernel of so many dependent stages can do: one small tile, between vector and cube cores in turn."""

import pypto

from pypto_moe.kernels.jit import fixed, jit_options


def _chain(x, stages):
    block = x
    for stage in range(stages):
        block = pypto.matmul(block, x, pypto.DT_FP32) if stage % 2 else pypto.add(block, 1.0)
    return block


@pypto.frontend.jit(**jit_options(blocks_in_flight=16))
def trivial(x: fixed(), out: fixed(), stages: int):
    for _ in pypto.loop(1):
        pypto.set_vec_tile_shapes(16, 16)
        pypto.set_cube_tile_shapes([16, 16], [16, 16], [16, 16])
        pypto.assemble(_chain(x, stages), [0, 0], out)
