"""Next to no work in each loop trip. Its times on a chip are what PyPTO's launch and a trip themselves cost."""

import pypto

from pypto_moe.kernels.blocks.rows import Rows
from pypto_moe.kernels.jit import fixed, jit_options, loop_end, per_token
from pypto_moe.kernels.tiling.classes import RouterTiling


@pypto.frontend.jit(**jit_options(blocks_in_flight=128))
def empty(x: per_token(), out: per_token(), dummy_value: fixed(), keeps_schedule: bool, tiling: RouterTiling):
    pypto.experimental.set_operation_options(combine_axis=False)
    num_rows = x.shape[0]
    for start in pypto.loop(0, loop_end(num_rows, dummy_value, keeps_schedule), tiling.block):
        rows = Rows.at(start, tiling.block, num_rows)
        pypto.set_vec_tile_shapes(tiling.block, x.shape[1])
        rows.store(pypto.add(rows.load(x), 1.0), out)
