"""An expert's network in MXFP8. The cube applies both operands' scales, so no vector stage has to dequantise."""

from dataclasses import dataclass

import pypto

from pypto_moe.kernels.blocks.activation import ACTIVATIONS
from pypto_moe.kernels.blocks.matmul import set_cube_tiles
from pypto_moe.kernels.blocks.rows import Rows, cast, to_fp32, unshared
from pypto_moe.kernels.jit import across_inputs
from pypto_moe.kernels.sizes import mx_tile
from pypto_moe.kernels.specs import MX_STEP, Activation
from pypto_moe.kernels.tiling.classes import FfnTiling, MatmulTiling


@dataclass(frozen=True)
class MxLinear:
    weight: pypto.Tensor  # [in, out]
    scale: pypto.Tensor  # [in / 64, out, 2]
    is_transposed: bool  # the weight is [out, in]
    is_scale_transposed: bool  # the scale is [out, in / 64, 2]
    rounds_up: bool

    def quantize(self, x: pypto.Tensor, task_rows: int) -> tuple[pypto.Tensor, pypto.Tensor]:
        """16-bit rows as e4m3 values and their scales."""
        pypto.set_vec_tile_shapes(*mx_tile(task_rows, x.shape[1]))
        rounding = pypto.ROUND_UP if self.rounds_up else pypto.ROUND_DOWN
        return pypto.quant_mx(x if x.dtype == pypto.DT_BF16 else to_fp32(x), pypto.DT_FP8E4M3, rounding, -1, False)

    def apply(
        self, values: pypto.Tensor, scale: pypto.Tensor, tiling: MatmulTiling, dtype: pypto.DataType
    ) -> pypto.Tensor:
        set_cube_tiles(tiling, values.dtype, MX_STEP)
        pypto.set_vec_tile_shapes(tiling.m, 32, 32)
        flips = {"b_trans": self.is_transposed, "scale_b_trans": self.is_scale_transposed}
        return pypto.scaled_mm(values, self.weight, dtype, scale, self.scale, **flips)


@dataclass(frozen=True)
class MxFfn:
    up: MxLinear
    activation: Activation
    down: MxLinear
    tiling: FfnTiling

    def apply(self, rows: Rows, x: pypto.Tensor, dtype: pypto.DataType, divisor: pypto.Tensor | None) -> pypto.Tensor:
        """Four stages. Like the stock ops, it rounds to `dtype` before and after the activation."""
        tiling = self.tiling
        pypto.set_pass_options(
            vec_nbuffer_setting=across_inputs(tiling.vector_merge), cube_nbuffer_setting={-1: tiling.cube_merge}
        )
        inner = self.up.apply(*self.up.quantize(x, tiling.quant_rows), tiling.up, dtype)
        pypto.set_vec_tile_shapes(*mx_tile(tiling.act_rows, self.down.weight.shape[self.down.is_transposed]))
        activated = cast(ACTIVATIONS[self.activation.name](rows, inner, self.activation), dtype)
        result = self.down.apply(*self.down.quantize(activated, tiling.act_rows), tiling.down, dtype)
        if divisor is None:
            return result
        pypto.set_vec_tile_shapes(tiling.out_rows, tiling.out_columns)
        return cast(pypto.div(unshared(to_fp32(result)), divisor), dtype)
