"""What the two plans of the routed experts share.

In a plan, column 0 and row 0 stand for "none". So local expert e has column e + 1, and the sorted rows count from 1.
"""

import pypto

from pypto_moe.kernels.blocks.quant import quantize
from pypto_moe.kernels.blocks.rows import ONE_ROW, Rows, counted, running_sum, tile_rows, to_fp32
from pypto_moe.kernels.jit import across_inputs, given
from pypto_moe.kernels.sizes import VECTOR_ELEMENTS, round_up, tile_columns


def is_expert(experts: int) -> pypto.Tensor:
    """A row with 0 in column 0, and 1 in those of the experts."""
    return pypto.minimum(counted(experts + 1), 1.0)


def _one_based(index: pypto.Tensor, count: int) -> pypto.Tensor:
    """index + 1 where the index is below `count`, and 0 where it is out of range."""
    return pypto.where(pypto.ge(index, float(count)), 0.0, pypto.maximum(pypto.add(index, 1.0), 0.0))


def zero_based(column: pypto.Tensor) -> pypto.Tensor:
    """An index that is always in range. "None" gives 0 too."""
    return pypto.cast(pypto.maximum(pypto.sub(column, 1.0), 0.0), pypto.DT_INT32)


def expert_columns(rows: Rows, ids: pypto.Tensor, expert_map: pypto.Tensor, experts: int) -> pypto.Tensor:
    if given(expert_map) is None:
        return _one_based(to_fp32(ids), experts)
    known = _one_based(to_fp32(ids), expert_map.shape[1])
    mapped = _one_based(pypto.gather(rows.repeat(expert_map), 1, zero_based(known)), experts)
    return pypto.mul(mapped, pypto.minimum(known, 1.0))


def blocks_of(rows: pypto.Tensor, size: int) -> pypto.Tensor:
    """How many blocks hold so many rows, as int32."""
    return pypto.cast(pypto.div(rows, float(size)), pypto.DT_INT32, pypto.CastMode.CAST_CEIL)


def in_whole_blocks(rows: pypto.Tensor, size: int) -> pypto.Tensor:
    return pypto.mul(to_fp32(blocks_of(rows, size)), float(size))


def totals_so_far(counts: pypto.Tensor) -> pypto.Tensor:
    """The running sum of one row. This sets the vector tile."""
    # PyPTO 9.2 transposes 16 columns at a time for this sum, and would read past a tile that has fewer.
    width = round_up(counts.shape[1], 16)
    pypto.set_vec_tile_shapes(width, width)  # one tile, as a row and as a column
    return ONE_ROW.columns(running_sum(ONE_ROW.padded(counts, width), 1), 0, counts.shape[1])


def quantized_at_once(capacity: int) -> int:
    """The tokens of one task."""
    return min(max(capacity // 32, 2), 32)


def store_quantized(rows: Rows, hidden_states: pypto.Tensor, quantized: pypto.Tensor, scales: pypto.Tensor) -> None:
    """A plan keeps few cores busy. Where all experts quantise a token alike, the other cores do that meanwhile."""
    hidden = hidden_states.shape[1]
    tile = min(rows.size, max(VECTOR_ELEMENTS // tile_columns(hidden), 1))
    pypto.experimental.set_operation_options(combine_axis=hidden > 1)
    pypto.set_pass_options(vec_nbuffer_setting=across_inputs(rows.size // tile))
    tile_rows(tile, hidden)
    values, scale = quantize(to_fp32(rows.load(hidden_states)))
    rows.store(values, quantized)
    rows.store(scale, scales)
