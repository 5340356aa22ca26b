"""An expert mask as an expert map, down a column: the local number of each marked expert, and -1 for the others."""

import pypto

from pypto_moe.kernels.blocks.rows import running_sum, to_fp32
from pypto_moe.kernels.jit import fixed, jit_options


@pypto.frontend.jit(**jit_options(blocks_in_flight=2))
def mask_to_map(mask: fixed(), expert_map: fixed()):
    pypto.experimental.set_operation_options(combine_axis=False)
    for _ in pypto.loop(1):
        pypto.set_vec_tile_shapes(mask.shape[0], 8)  # PyPTO miscompiles the carry between tiles of one column
        marks = pypto.minimum(pypto.maximum(to_fp32(mask), 0.0), 1.0)
        numbers = pypto.sub(pypto.mul(running_sum(marks, 0), marks), 1.0)
        pypto.assemble(pypto.cast(numbers, pypto.DT_INT32), [0, 0], expert_map)
