"""One layer of an expert, in any format: quantise the rows, multiply, and scale the result."""

from dataclasses import dataclass

import pypto

from pypto_moe.kernels.blocks.matmul import partial_products, total
from pypto_moe.kernels.blocks.quant import quantize, quantize_fp8, quantize_like_fp8
from pypto_moe.kernels.blocks.rows import Index, Rows, cast, to_fp32
from pypto_moe.kernels.blocks.unpack import decode_fp8, widen_int8
from pypto_moe.kernels.jit import across_inputs, given
from pypto_moe.kernels.sizes import widened_rows
from pypto_moe.kernels.specs import Format, Number
from pypto_moe.kernels.tiling.classes import MatmulTiling

# Each takes fp32 rows and the kernel's 16-bit type, and gives the cube's operand and the rows' scales.
QUANTIZERS = {
    Number.INT8: lambda x, dtype: quantize(x),
    Number.FP8: lambda x, dtype: quantize_fp8(x),
    Number.SOFT_FP8: quantize_like_fp8,
    Number.FLOAT16: lambda x, dtype: (cast(x, dtype), None),
}
WIDENERS = {Number.INT8: widen_int8, Number.SOFT_FP8: decode_fp8}
WIDENED_TILES = 8  # in one task


@dataclass(frozen=True)
class Operand:
    """Rows in the type that the cube multiplies."""

    values: pypto.Tensor
    scale: pypto.Tensor | None = None  # [rows, 1]

    def rows(self, rows: Rows) -> "Operand":
        return Operand(rows.load(self.values), None if self.scale is None else rows.load(self.scale))


def _as_whole(x: pypto.Tensor) -> pypto.Tensor:
    """PyPTO lets only a view or a store have a valid shape that a core reads. An empty `x` gives leftovers."""
    whole = pypto.tensor(x.shape, x.dtype)
    pypto.assemble(x, [0, 0], whole)
    return Rows(0, x.shape[0], x.shape[0]).load(whole)


@dataclass(frozen=True)
class Linear:
    format: Format
    weight: pypto.Tensor  # [in, out]
    scale: pypto.Tensor | None  # [1, out]
    is_transposed: bool = False  # the weight is [out, in]
    smooth: pypto.Tensor | None = None  # [1, in]
    is_stacked: bool = False  # the weight is a view into those of all experts
    is_used: Index | None = None  # if given, 1 or 0. With 0 the matmul has no rows and no columns, and loads nothing

    @property
    def width(self) -> int:
        return self.weight.shape[0 if self.is_transposed else 1]

    def operand(self, rows: Rows, x: pypto.Tensor, dtype: pypto.DataType) -> Operand:
        """`dtype` is the kernel's 16-bit type. `x` is fp32, or may have that type if it is not to be quantised."""
        smoothed = x if self.smooth is None else pypto.mul(x, rows.repeat(self.smooth))
        return Operand(*QUANTIZERS[self.format.activation](smoothed, dtype))

    def products(self, rows: Rows, x: Operand, tiling: MatmulTiling, narrowed: bool) -> list[pypto.Tensor]:
        """See `partial_products`. No scale is applied yet."""
        if self.is_stacked:  # the load of an NZ weight needs the size of one matrix
            pypto.set_matrix_size([rows.size, x.values.shape[1], self.width])
        values = x.values if self.is_used is None else Rows(0, rows.size, rows.size * self.is_used).load(x.values)
        tiles = tiling.loading_x_once(x.values.shape[1], self.format.cube_bytes) if self.is_stacked else tiling
        return partial_products(rows, values, self.weight, tiles, self.is_transposed, narrowed)

    def apply(
        self,
        rows: Rows,
        x: Operand,
        tiling: MatmulTiling,
        tile: tuple[int, int],
        dtype: pypto.DataType,
        repeats_scale: bool = False,
    ) -> pypto.Tensor:
        """The result, in vector tiles of `tile`. `repeats_scale` suits tiles of whole rows: see `Rows.repeat`."""
        needs_no_vector_stage = (
            self.scale is None and x.scale is None and tiling.splits == 1 and dtype == x.values.dtype
        )
        terms = self.products(rows, x, tiling, needs_no_vector_stage)
        if self.is_used is not None:
            terms = [_as_whole(term) for term in terms]
        pypto.set_vec_tile_shapes(*tile)
        if needs_no_vector_stage:
            return terms[0]
        result = total(terms) if x.scale is None else pypto.mul(total(terms), x.scale)
        if self.scale is not None:
            result = pypto.mul(result, rows.repeat(self.scale) if repeats_scale else to_fp32(self.scale))
        return cast(result, dtype)


@dataclass(frozen=True)
class Stack:
    """The same layer of every local expert: weights [experts * in, out], scales [experts, out] and [experts, in]."""

    format: Format
    weights: pypto.Tensor
    scales: pypto.Tensor | None
    smooth: pypto.Tensor | None
    height: int  # of one expert's weight
    is_transposed: bool
    wide: pypto.Tensor | None  # if the cube cannot read the weights: room for a few of them in 16 bits

    @classmethod
    def of(
        cls,
        format: Format,
        weights: pypto.Tensor,
        scales: pypto.Tensor,
        smooth: pypto.Tensor | None = None,
        is_transposed: bool = False,
        wide: pypto.Tensor | None = None,
    ) -> "Stack":
        """Call this before the kernel's loops, with its own arguments."""
        experts, height, width = weights.shape
        flat = pypto.reshape(weights, [experts * height, width], inplace=True)
        smoothing, room = (None if tensor is None else given(tensor) for tensor in (smooth, wide))
        return cls(format, flat, given(scales), smoothing, height, is_transposed, room)

    def batch(self, unlimited: int) -> int:
        """How many experts' weights can be ready for the cube at once."""
        return unlimited if self.wide is None else self.wide.shape[0] // self.height

    @property
    def strip(self) -> int:
        """The rows that `widen` takes."""
        return widened_rows(self.height, self.weights.shape[1])

    def widen(self, index: Index, place: Index, first: Index) -> None:
        """Write a strip of an expert's weight, from row `first`, to that place in `wide`."""
        assert self.wide is not None
        pypto.set_pass_options(vec_nbuffer_setting=across_inputs(WIDENED_TILES))
        rows = Rows.at(index * self.height + first, self.strip, (index + 1) * self.height)
        widened = WIDENERS[self.format.weight](rows.load(self.weights), self.wide.dtype)
        pypto.assemble(widened, [place * self.height + first, 0], self.wide)

    def weight(self, index: Index, place: Index = 0, is_used: Index | None = None) -> pypto.Tensor:
        source, position = (self.weights, index) if self.wide is None else (self.wide, place)
        shape, offset = [self.height, source.shape[1]], [position * self.height, 0]
        if is_used is None:
            return pypto.view(source, shape, offset)
        valid = [shape[0] * is_used, shape[1]] if self.is_transposed else [shape[0], shape[1] * is_used]
        return pypto.view(source, shape, offset, valid_shape=valid)

    def expert(self, index: Index, place: Index = 0, is_used: Index | None = None) -> Linear:
        """`place` is where `widen` has put the weight, if it needs that."""
        weight = self.weight(index, place, is_used)
        # PyPTO's own valid shape would depend on an index that a core reads, which the interpreter cannot follow.
        own = Rows(index, 1, 1)
        scale, smooth = (None if rows is None else own.load(rows) for rows in (self.scales, self.smooth))
        return Linear(self.format, weight, scale, self.is_transposed, smooth, is_stacked=True, is_used=is_used)
