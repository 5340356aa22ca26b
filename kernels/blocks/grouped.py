"""One block of a grouped matmul: int8 rows times an expert's int8 or int4 weight, dequantised per channel."""

import pypto

from pypto_moe.kernels.blocks.experts import add_in_order
from pypto_moe.kernels.blocks.linear import Linear, Operand
from pypto_moe.kernels.blocks.matmul import partial_products, total
from pypto_moe.kernels.blocks.quant import to_int8
from pypto_moe.kernels.blocks.rows import ONE_ROW, Index, Rows, row_of, tile_rows, to_fp32
from pypto_moe.kernels.blocks.unpack import INT4_EXCESS, unpack_int4
from pypto_moe.kernels.jit import across_inputs, given
from pypto_moe.kernels.tiling.classes import GroupedTiling


def int8_product(rows: Rows, x: pypto.Tensor, layer: Linear, tiling: GroupedTiling) -> pypto.Tensor:
    pypto.set_pass_options(
        cube_l1_reuse_setting={-1: tiling.cube_merge}, vec_nbuffer_setting=across_inputs(tiling.out_merge)
    )
    return layer.apply(rows, Operand(x), tiling.product, (tiling.out_rows, tiling.out_columns), pypto.DT_FP32)


def int4_product(
    rows: Rows,
    x: pypto.Tensor,
    packed: pypto.Tensor,
    scale_words: pypto.Tensor,
    low_words: pypto.Tensor,
    bias: pypto.Tensor,
    offset: pypto.Tensor,
    expert: Index,
    groups: int,
    tiling: GroupedTiling,
) -> pypto.Tensor:
    """Sum over k-groups of (x - 8) @ w * scale + offset * sum(x), plus the bias."""
    depth, width = x.shape[1] // groups, packed.shape[1] * 2
    pypto.set_pass_options(vec_nbuffer_setting={-1: 4})
    tile_rows(1, depth)
    eights = to_int8(ONE_ROW.full(depth, 8.0))  # x - 8 would overflow int8

    terms = []
    for group in range(groups):
        w = unpack_int4(pypto.view(packed, [depth, width // 2], [group * depth, 0]), tiling.product.n)
        part = rows.columns(x, group * depth, depth)
        product, shift = (
            partial_products(rows, part, w, tiling.product),
            partial_products(ONE_ROW, eights, w, tiling.product),
        )
        tile_rows(max(min(8192 // depth, 32), 1), depth)
        row_sums = pypto.sum(to_fp32(pypto.cast(part, pypto.DT_FP16)), -1, True)
        excess = pypto.mul(pypto.sub(row_sums, 8.0 * depth), float(INT4_EXCESS))
        pypto.set_vec_tile_shapes(tiling.out_rows, tiling.out_columns)
        scale = pypto.index_select(row_of(scale_words, expert * groups + group), 1, low_words)
        terms.append(pypto.mul(pypto.sub(pypto.sub(total(product), total(shift)), excess), scale))
        if given(offset) is not None:
            terms.append(pypto.mul(rows.repeat(row_of(offset, expert * groups + group)), row_sums))
    return add_in_order(terms if given(bias) is None else [*terms, row_of(bias, expert)])
