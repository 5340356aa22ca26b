"""The feed-forward network of one expert, shared or routed."""

from dataclasses import dataclass

import pypto

from pypto_moe.kernels.blocks.activation import ACTIVATIONS
from pypto_moe.kernels.blocks.linear import Linear, Operand, Stack
from pypto_moe.kernels.blocks.rows import Index, Rows, tile_rows, unshared
from pypto_moe.kernels.jit import across_inputs
from pypto_moe.kernels.sizes import tile_columns
from pypto_moe.kernels.specs import Activation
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


@dataclass(frozen=True)
class Experts:
    """The networks of all local experts."""

    up: Stack
    activation: Activation
    down: Stack
    tiling: FfnTiling
    dtype: pypto.DataType

    def at(self, index: Index, place: Index) -> Ffn:
        """`place` is where its weights have been widened to, if they need that."""
        up, down = self.up.expert(index, place), self.down.expert(index, place)
        return Ffn(up, self.activation, down, self.tiling, self.dtype)
