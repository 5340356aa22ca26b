"""The W8A8 SwiGLU feed-forward network."""

import pypto

from pypto_moe.kernels.blocks.activation import swiglu
from pypto_moe.kernels.blocks.matmul import partial_products, total
from pypto_moe.kernels.blocks.quant import dequantize, quantize
from pypto_moe.kernels.blocks.rows import Rows, tile_rows, to_fp32
from pypto_moe.kernels.config import FfnTiling


def w8a8_ffn(
    rows: Rows,
    x: pypto.Tensor,
    w13: pypto.Tensor,
    w13_scale: pypto.Tensor,
    w2: pypto.Tensor,
    w2_scale: pypto.Tensor,
    tiling: FfnTiling,
) -> pypto.Tensor:
    """Five stages that alternate between vector and cube cores. `x` and the result are fp32."""
    pypto.set_pass_options(vec_nbuffer_setting={-1: tiling.merge})
    tile_rows(tiling.quant_rows, x.shape[1])
    x_int8, x_scale = quantize(x)

    up = partial_products(rows, x_int8, w13, tiling.up)

    tile_rows(tiling.act_rows, w13.shape[1])
    act_int8, act_scale = quantize(swiglu(rows, dequantize(total(up), x_scale, rows.repeat(w13_scale))))

    down = partial_products(rows, act_int8, w2, tiling.down)

    pypto.set_vec_tile_shapes(tiling.out_rows, tiling.out_columns)
    return dequantize(total(down), act_scale, to_fp32(w2_scale))
