"""Running totals down the columns of an int32 table: group sizes to group ends, or an expert mask to a map."""

import pypto

from pypto_moe.kernels.blocks.rows import running_sum, to_fp32
from pypto_moe.kernels.jit import fixed, jit_options


@pypto.frontend.jit(**jit_options(blocks_in_flight=2))
def running_totals(values: fixed(), totals: fixed(), mask_to_map: bool):
    pypto.experimental.set_operation_options(combine_axis=False)
    for _ in pypto.loop(1):
        pypto.set_vec_tile_shapes(512, 8)
        counts = pypto.minimum(pypto.maximum(to_fp32(values), 0.0), 1.0 if mask_to_map else 2.0**20)
        result = running_sum(counts, 0)
        if mask_to_map:
            result = pypto.sub(pypto.mul(result, counts), 1.0)
        pypto.assemble(pypto.cast(result, pypto.DT_INT32), [0, 0], totals)
