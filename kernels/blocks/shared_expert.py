"""The expert that every token goes through."""

from dataclasses import dataclass

import pypto

from pypto_moe.kernels.blocks.activation import one_over_sigmoid
from pypto_moe.kernels.blocks.ffn import Ffn
from pypto_moe.kernels.blocks.linear import Linear, Operand
from pypto_moe.kernels.blocks.mx_ffn import MxFfn, MxLinear
from pypto_moe.kernels.blocks.rows import Rows, tile_rows
from pypto_moe.kernels.jit import given
from pypto_moe.kernels.specs import UNQUANTIZED, Activation, Format, Number
from pypto_moe.kernels.tiling.classes import FfnTiling


@dataclass(frozen=True)
class SharedExpert:
    """A kernel's own arguments."""

    w13: pypto.Tensor
    w13_scale: pypto.Tensor
    w2: pypto.Tensor
    w2_scale: pypto.Tensor
    gate_weight: pypto.Tensor
    format: Format
    activation: Activation
    transposed: tuple[bool, ...]

    def store(
        self,
        rows: Rows,
        x: pypto.Tensor,
        wide_x: pypto.Tensor,
        out: pypto.Tensor,
        tiling: FfnTiling,
        quantized: Operand | None = None,
    ) -> None:
        """`wide_x` is `x` in fp32, and `quantized` is `x` in int8, if the kernel has that already."""
        divisor = None
        if given(self.gate_weight) is not None:
            tile_rows(tiling.quant_rows, x.shape[1])
            # Arithmetic between two columns would run under a mask of all zeros in a tile past the last row, which
            # the chip forbids. So the sigmoid's division is left to the whole rows.
            divisor = one_over_sigmoid(pypto.sum(pypto.mul(wide_x, rows.repeat(self.gate_weight)), -1, True))
        if self.format.weight is Number.MXFP8:
            first = MxLinear(self.w13, self.w13_scale, self.transposed[0], self.transposed[2], self.format.rounds_up)
            second = MxLinear(self.w2, self.w2_scale, self.transposed[1], self.transposed[3], self.format.rounds_up)
            return rows.store(MxFfn(first, self.activation, second, tiling).apply(rows, x, out.dtype, divisor), out)
        up = Linear(self.format, self.w13, given(self.w13_scale), self.transposed[0])
        down = Linear(self.format, self.w2, given(self.w2_scale), self.transposed[1])
        ffn = Ffn(up, self.activation, down, tiling, out.dtype)
        rows.store(ffn.apply(rows, quantized or (x if self.format is UNQUANTIZED else wide_x), out.dtype, divisor), out)
