"""One block of a grouped matmul: int8 rows times an expert's int8 or int4 weight, dequantised per channel."""

import functools
from dataclasses import dataclass

import pypto

from pypto_moe.kernels.blocks.experts import add_in_order
from pypto_moe.kernels.blocks.linear import Linear, Operand
from pypto_moe.kernels.blocks.matmul import partial_products, total
from pypto_moe.kernels.blocks.quant import to_int8
from pypto_moe.kernels.blocks.rows import ONE_ROW, Index, Rows, row_of, row_sums, tile_rows, to_fp32
from pypto_moe.kernels.blocks.unpack import INT4_EXCESS, high_nibbles, unpack_int4
from pypto_moe.kernels.jit import RELEASE, across_inputs
from pypto_moe.kernels.releases import Release
from pypto_moe.kernels.sizes import ceil_div
from pypto_moe.kernels.tiling.classes import GroupedTiling

WHOLE_ROW = 2048  # the most columns of which a vector core can sum 8 rows at once


@dataclass(frozen=True)
class Weighted:
    """Rows of x, and the columns that multiply their results.

    The product of those columns would be a task of its own, and PyPTO would then cut some of its readers in two.
    """

    values: pypto.Tensor
    factors: list[pypto.Tensor]


def _times(block: pypto.Tensor, factors: list[pypto.Tensor]) -> pypto.Tensor:
    return functools.reduce(pypto.mul, factors, block)


def int8_product(rows: Rows, x: Weighted, layer: Linear, tiling: GroupedTiling) -> pypto.Tensor:
    pypto.set_pass_options(
        cube_l1_reuse_setting={-1: tiling.cube_merge}, vec_nbuffer_setting=across_inputs(tiling.out_merge)
    )
    tile = ceil_div(tiling.out_rows * rows.size, tiling.block), tiling.out_columns
    return _times(layer.apply(rows, Operand(x.values), tiling.product, tile, pypto.DT_FP32), x.factors)


@dataclass(frozen=True)
class Int4:
    """One expert's layer. Its scales, offsets and bias are rows of those of all experts."""

    packed: pypto.Tensor  # [k, n / 2]
    scales: pypto.Tensor
    biases: pypto.Tensor | None
    offsets: pypto.Tensor | None
    expert: Index
    groups: int  # along k

    @property
    def depth(self) -> int:
        """Of a group."""
        return self.packed.shape[0] // self.groups

    def row(self, group: int) -> Index:
        return self.expert * self.groups + group

    def finish(
        self,
        rows: Rows,
        scaled: list[pypto.Tensor],
        x_sums: list[pypto.Tensor],
        factors: list[pypto.Tensor],
        first: int,
    ) -> pypto.Tensor:
        """The result's columns from `first`, given each group's scaled product there and its sum of x."""
        width, terms = scaled[0].shape[1], list(scaled)
        if self.offsets is not None:
            for group, sums in enumerate(x_sums):
                terms.append(pypto.mul(rows.repeat(_piece(self.offsets, self.row(group), first, width)), sums))
        if self.biases is not None:
            terms.append(_piece(self.biases, self.expert, first, width))
        return _times(add_in_order(terms), factors)


def _shared(vector: pypto.Tensor) -> pypto.Tensor:
    """PyPTO loads a tensor again for each tile that reads it. Adding 0 makes one copy for all."""
    return pypto.add(vector, 0.0)


def _piece(matrix: pypto.Tensor, row: Index, first: int, width: int) -> pypto.Tensor:
    return _shared(pypto.view(matrix, [1, width], [row, first]))


def _sums_of(x: pypto.Tensor, tiling: GroupedTiling) -> pypto.Tensor:
    """Larger tiles than these would spill, and 9.2's cost model stops on that."""
    depth = x.shape[1]
    # Whole rows are three times as fast. But 0.2.0 puts their sums into one task with all that reads them.
    if depth <= WHOLE_ROW and RELEASE >= Release.CANN_9_2:
        pypto.set_vec_tile_shapes(min(tiling.out_rows, WHOLE_ROW // depth * 8), depth)
    else:
        pypto.set_vec_tile_shapes(tiling.out_rows, 8 * 1024 // max(tiling.out_rows, 32) // 32 * 32)
    return row_sums(to_fp32(pypto.cast(x, pypto.DT_FP16)))


def int4_product(rows: Rows, x: Weighted, layer: Int4, low_words: pypto.Tensor, tiling: GroupedTiling) -> pypto.Tensor:
    """From torch_npu's layout: the sum over k-groups of (x - 8) @ w * scale + offset * sum(x), plus the bias."""
    depth, half = layer.depth, layer.packed.shape[1]
    pypto.set_pass_options(vec_nbuffer_setting={-1: 4})
    tile_rows(1, depth)
    eights = to_int8(ONE_ROW.full(depth, 8.0))  # x - 8 would overflow int8

    scaled, x_sums = [], []
    for group in range(layer.groups):
        w = unpack_int4(pypto.view(layer.packed, [depth, half], [group * depth, 0]), tiling.product.n)
        part = rows.columns(x.values, group * depth, depth)
        product = partial_products(rows, part, w, tiling.product)
        shift = partial_products(ONE_ROW, eights, w, tiling.product)
        x_sums.append(_sums_of(part, tiling))
        excess = pypto.mul(pypto.sub(x_sums[-1], 8.0 * depth), float(INT4_EXCESS))
        pypto.set_vec_tile_shapes(tiling.out_rows, tiling.out_columns)
        scale = pypto.index_select(row_of(layer.scales, layer.row(group)), 1, low_words)
        scaled.append(pypto.mul(pypto.sub(pypto.sub(total(product), total(shift)), excess), scale))
    return layer.finish(rows, scaled, x_sums, x.factors, 0)


def store_repacked_product(rows: Rows, x: Weighted, layer: Int4, tiling: GroupedTiling, target: pypto.Tensor) -> None:
    """From `repack_int4`'s layout: the sum over k-groups of x @ w * scale + offset * sum(x), plus the bias.

    A byte is 16 * high + low + 8, with `low` from column j and `high` from column j + n / 2. The cube multiplies the
    bytes as they are, so only `high` is unpacked: x @ low = x @ bytes - 16 * x @ high - 8 * sum(x).
    """
    depth, half = layer.depth, layer.packed.shape[1]
    pypto.set_pass_options(vec_nbuffer_setting={-1: 16}, cube_l1_reuse_setting={-1: 2})
    parts = [rows.columns(x.values, group * depth, depth) for group in range(layer.groups)]
    x_sums = [_sums_of(part, tiling) for part in parts]
    # PyPTO joins tiles into tasks in the order that they were made. Strip by strip, each cube task waits for few.
    for first in range(0, half, tiling.product.n):
        width = min(tiling.product.n, half - first)
        products = []
        pypto.set_pass_options(sg_set_scope=-1)
        for group, part in enumerate(parts):
            packed = pypto.view(layer.packed, [depth, width], [group * depth, first])
            pypto.set_pass_options(sg_set_scope=2)  # or 9.2 makes a task of each tile's first cast
            operands = packed, high_nibbles(packed, tiling.product.n)
            pypto.set_pass_options(sg_set_scope=-1)
            products.append([partial_products(rows, part, w, tiling.product) for w in operands])

        lows, highs = [], []
        pypto.set_pass_options(sg_set_scope=1)  # both halves in one task, which loads each product once
        pypto.set_vec_tile_shapes(tiling.out_rows, tiling.out_columns)
        sums = [_shared(column) for column in x_sums]
        factors = [_shared(column) for column in x.factors]
        for group, terms in enumerate(products):
            both, high = map(total, terms)
            low = pypto.sub(pypto.sub(both, pypto.mul(high, 16.0)), pypto.mul(sums[group], 8.0))
            lows.append(pypto.mul(low, _piece(layer.scales, layer.row(group), first, width)))
            highs.append(pypto.mul(high, _piece(layer.scales, layer.row(group), half + first, width)))
        for column, scaled in ((first, lows), (half + first, highs)):
            rows.store(layer.finish(rows, scaled, sums, factors, column), target, column)
