"""The feed-forward network of one expert, shared or routed."""

from dataclasses import dataclass, replace

import pypto

from pypto_moe.kernels.blocks.activation import ACTIVATIONS
from pypto_moe.kernels.blocks.linear import Linear, Operand, Stack
from pypto_moe.kernels.blocks.rows import Index, Rows, tile_rows, to_fp32, unshared
from pypto_moe.kernels.jit import across_inputs
from pypto_moe.kernels.sizes import tile_columns
from pypto_moe.kernels.specs import Activation, Number
from pypto_moe.kernels.tiling.classes import FfnTiling


@dataclass(frozen=True)
class Ffn:
    up: Linear
    activation: Activation
    down: Linear
    tiling: FfnTiling
    dtype: pypto.DataType  # of activations that are not 8-bit

    def activated(self, rows: Rows, x: pypto.Tensor | Operand, divisor: pypto.Tensor | None = None) -> Operand:
        """The last layer's operand. `divisor` [rows, 1] divides it."""
        tiling = self.tiling
        vector_merge = across_inputs(tiling.vector_merge) if tiling.cube_merge > 1 else {-1: tiling.vector_merge}
        # A single row needs all cores for `up`, whose tiles PyPTO numbers 0. So only those of `down` are merged.
        cube_merge = {-1: tiling.cube_merge} | ({0: 1} if tiling.block == 1 < tiling.cube_merge else {})
        pypto.set_pass_options(vec_nbuffer_setting=vector_merge, cube_nbuffer_setting=cube_merge)
        if isinstance(x, Operand):
            operand = x
        else:
            tile_rows(tiling.quant_rows, x.shape[1])
            operand = self.up.operand(rows, x, self.dtype)

        whole_rows = tiling.act_rows, tile_columns(self.up.width)
        inner = self.up.apply(rows, operand, tiling.up, whole_rows, pypto.DT_FP32, repeats_scale=True)
        activated = ACTIVATIONS[self.activation.name](rows, inner, self.activation)
        if divisor is not None:  # the last layer is linear, and may have no vector stage after it
            activated = pypto.div(unshared(activated), divisor)
        return self.down.operand(rows, activated, self.dtype)

    def apply(
        self, rows: Rows, x: pypto.Tensor | Operand, result_dtype: pypto.DataType, divisor: pypto.Tensor | None = None
    ) -> pypto.Tensor:
        """Up to five stages that alternate between vector and cube cores. `divisor` [rows, 1] divides the result."""
        tile = self.tiling.out_rows, self.tiling.out_columns
        return self.down.apply(rows, self.activated(rows, x, divisor), self.tiling.down, tile, result_dtype)

    def prepared(self, x: Operand) -> pypto.Tensor | Operand:
        """Rows that are still to be quantised go in fp32."""
        tile_rows(self.tiling.quant_rows, x.values.shape[1])
        return to_fp32(x.values) if x.scale is None and self.up.format.activation is not Number.FLOAT16 else x

    def store_unscaled(self, rows: Rows, x: Operand, results: pypto.Tensor, row_scales: pypto.Tensor | None) -> None:
        """Store the last matmul's result as it is, and its rows' scales if it has any."""
        operand = self.activated(rows, self.prepared(x))
        if operand.scale is not None:
            rows.store(operand.scale, row_scales)
        whole = replace(self.tiling.down, splits=1)
        rows.store(self.down.products(rows, operand, whole, results.dtype == operand.values.dtype)[0], results)


@dataclass(frozen=True)
class Experts:
    """The networks of all local experts."""

    up: Stack
    activation: Activation
    down: Stack
    tiling: FfnTiling
    dtype: pypto.DataType

    def at(self, index: Index, place: Index = 0, is_used: Index | None = None) -> Ffn:
        """`place` is where its weights have been widened to, if they need that."""
        up, down = self.up.expert(index, place, is_used), self.down.expert(index, place, is_used)
        return Ffn(up, self.activation, down, self.tiling, self.dtype)
