"""The feed-forward network of one expert, shared or routed."""

import pypto

from pypto_moe.kernels.blocks.activation import ACTIVATIONS
from pypto_moe.kernels.blocks.linear import Linear
from pypto_moe.kernels.blocks.rows import Rows, tile_rows
from pypto_moe.kernels.jit import across_inputs
from pypto_moe.kernels.sizes import tile_columns
from pypto_moe.kernels.specs import Activation
from pypto_moe.kernels.tiling.classes import FfnTiling


def ffn(
    rows: Rows,
    x: pypto.Tensor,
    up: Linear,
    activation: Activation,
    down: Linear,
    tiling: FfnTiling,
    dtype: pypto.DataType,
) -> pypto.Tensor:
    """Five stages that alternate between vector and cube cores.

    `x` and the result are fp32. Activations that are not 8-bit have the type `dtype`.
    """
    vector_merge = across_inputs(tiling.vector_merge) if tiling.cube_merge > 1 else {-1: tiling.vector_merge}
    pypto.set_pass_options(vec_nbuffer_setting=vector_merge, cube_nbuffer_setting={-1: tiling.cube_merge})
    tile_rows(tiling.quant_rows, x.shape[1])
    whole_rows = tiling.act_rows, tile_columns(up.weight.shape[1])
    inner = up.apply(rows, up.operand(rows, x, dtype), tiling.up, whole_rows, repeats_scale=True)
    activated = ACTIVATIONS[activation.name](rows, inner, activation)
    return down.apply(rows, down.operand(rows, activated, dtype), tiling.down, (tiling.out_rows, tiling.out_columns))
