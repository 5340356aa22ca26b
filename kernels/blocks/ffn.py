"""The feed-forward network of one expert, shared or routed."""

from dataclasses import dataclass

import pypto

from pypto_moe.kernels.blocks.activation import gelu, swiglu
from pypto_moe.kernels.blocks.matmul import partial_products, total
from pypto_moe.kernels.blocks.quant import quantize, quantize_fp8, quantize_like_fp8
from pypto_moe.kernels.blocks.rows import Index, Rows, row_of, tile_rows, to_fp32
from pypto_moe.kernels.blocks.unpack import decode_fp8, widen_int8
from pypto_moe.kernels.config import Experts, FfnTiling, MatmulTiling
from pypto_moe.kernels.jit import across_inputs

W8A8_SWIGLU = Experts()


@dataclass(frozen=True)
class Linear:
    weight: pypto.Tensor  # [in, out]
    scale: pypto.Tensor | None  # [1, out]
    smooth: pypto.Tensor | None = None  # [1, in]
    is_stacked: bool = False  # the weight is a view into those of all experts


@dataclass(frozen=True)
class Stack:
    """The same layer of every local expert: weights [experts * in, out], scales [experts, out] and [experts, in]."""

    weights: pypto.Tensor
    scales: pypto.Tensor | None
    smooth: pypto.Tensor | None
    inputs: int

    @classmethod
    def of(cls, weights: pypto.Tensor, scales: pypto.Tensor | None, smooth: pypto.Tensor | None = None) -> "Stack":
        """Call this before the kernel's loops."""
        experts, inputs, outputs = weights.shape
        return cls(pypto.reshape(weights, [experts * inputs, outputs], inplace=True), scales, smooth, inputs)

    def expert(self, index: Index) -> Linear:
        weight = pypto.view(self.weights, [self.inputs, self.weights.shape[1]], [index * self.inputs, 0])
        scale = None if self.scales is None else row_of(self.scales, index)
        return Linear(weight, scale, None if self.smooth is None else row_of(self.smooth, index), True)


def _operand(
    rows: Rows, x: pypto.Tensor, layer: Linear, experts: Experts, half: pypto.DataType
) -> tuple[pypto.Tensor, pypto.Tensor | None]:
    """fp32 rows in the type that the cube multiplies, and their scales if they were quantised."""
    if not experts.quantize:
        return pypto.cast(x, half), None
    smoothed = x if layer.smooth is None else pypto.mul(x, rows.repeat(layer.smooth))
    if experts.weights == "int8":
        return quantize(smoothed)
    return quantize_fp8(smoothed) if experts.weights == "fp8" else quantize_like_fp8(smoothed, half)


def _products(rows: Rows, x: pypto.Tensor, layer: Linear, experts: Experts, tiling: MatmulTiling) -> list[pypto.Tensor]:
    weight = layer.weight
    if weight.dtype != x.dtype:
        weight = decode_fp8(weight, x.dtype) if experts.weights == "fp8_bytes" else widen_int8(weight, x.dtype)
    if layer.is_stacked:  # the load of an NZ weight needs the size of one matrix
        pypto.set_matrix_size([rows.size, weight.shape[0], weight.shape[1]])
    return partial_products(rows, x, weight, tiling)


def _dequantize(terms: list[pypto.Tensor], token_scale: pypto.Tensor | None) -> pypto.Tensor:
    return total(terms) if token_scale is None else pypto.mul(total(terms), token_scale)


def ffn(
    rows: Rows,
    x: pypto.Tensor,
    up: Linear,
    down: Linear,
    tiling: FfnTiling,
    experts: Experts = W8A8_SWIGLU,
    half: pypto.DataType = pypto.DT_BF16,
) -> pypto.Tensor:
    """Five stages that alternate between vector and cube cores.

    `x` and the result are fp32. Activations that are not 8-bit have the type `half`.
    """
    vector_merge = across_inputs(tiling.merge) if tiling.cube_merge > 1 else {-1: tiling.merge}
    pypto.set_pass_options(vec_nbuffer_setting=vector_merge, cube_nbuffer_setting={-1: tiling.cube_merge})
    tile_rows(tiling.quant_rows, x.shape[1])
    operand, token_scale = _operand(rows, x, up, experts, half)

    terms = _products(rows, operand, up, experts, tiling.up)

    tile_rows(tiling.act_rows, terms[0].shape[1])
    inner = _dequantize(terms, token_scale)
    if up.scale is not None:
        inner = pypto.mul(inner, rows.repeat(up.scale))
    activated = swiglu(rows, inner) if experts.activation == "swiglu" else gelu(rows, inner)
    operand, token_scale = _operand(rows, activated, down, experts, half)

    terms = _products(rows, operand, down, experts, tiling.down)

    pypto.set_vec_tile_shapes(tiling.out_rows, tiling.out_columns)
    result = _dequantize(terms, token_scale)
    return result if down.scale is None else pypto.mul(result, to_fp32(down.scale))
