"""The sorted rows that the routed experts write, and each token's weighted sum of them."""

from dataclasses import dataclass, replace

import pypto

from pypto_moe.kernels.blocks.experts import add_in_order, result_dtype
from pypto_moe.kernels.blocks.rows import Rows, at_most, cast, to_fp32
from pypto_moe.kernels.sizes import ALIGNMENT, VECTOR_ELEMENTS, round_up, tile_columns
from pypto_moe.kernels.tiling.blocks import Blocks

FINISHED_BF16_ELEMENTS = 16 * 1024  # of a tile. Such rows need the fewest temporaries


def _per_slot(column: pypto.Tensor, width: int) -> pypto.Tensor:
    shape = [*column.shape[:2], width]
    return pypto.expand_clone(column, shape, valid_shape=shape)


@dataclass(frozen=True)
class Results:
    """Listed blocks store their rows as the last matmul gave them. Scaling those here saves a stage of many tasks."""

    blocks: Blocks
    rows: pypto.Tensor
    row_scales: pypto.Tensor | None  # a column
    weight_scales: pypto.Tensor | None  # a row for each expert
    slot_rows: pypto.Tensor
    slot_experts: pypto.Tensor
    slot_weights: pypto.Tensor  # [T, K, 1]

    def with_fixed_shapes(self) -> "Results":
        """Call this once in a loop trip, since the interpreter allocates each such view in full."""
        most = self.blocks.most_rows
        scales = None if self.row_scales is None else at_most(most, self.row_scales)
        return replace(self, rows=at_most(most, self.rows), row_scales=scales)

    def store_sums(self, tokens: Rows, out: pypto.Tensor) -> None:
        """Weight the results of a few tokens, and add each token's in slot order. `out` is [T, 1, H]."""
        size, top_k, hidden = tokens.size, self.slot_rows.shape[1], self.rows.shape[1]
        weight_scales = self.weight_scales if self.blocks.is_listed else None
        room = VECTOR_ELEMENTS // 2 if weight_scales is not None else VECTOR_ELEMENTS
        if not self.blocks.is_listed and self.rows.dtype == pypto.DT_BF16:
            room = FINISHED_BF16_ELEMENTS
        step = min(tile_columns(hidden, room // (size * top_k)), hidden)
        pypto.set_vec_tile_shapes(size, top_k, round_up(step, ALIGNMENT))
        # A broadcast along rows takes a pipe flag that PyPTO also hands to gathers, and a flag that is set twice can
        # hang the core. So these tokens, which are one task, share their broadcasts, and those come before all else.
        shape = [size, top_k, 1]
        weights = _per_slot(pypto.view(self.slot_weights, shape, [tokens.start, 0, 0], valid_shape=shape), step)
        places = tokens.load(self.slot_rows)
        by_row = None if self.row_scales is None else _per_slot(pypto.index_select(self.row_scales, 0, places), step)
        gathered = to_fp32(pypto.index_select(self.rows, 0, places))
        by_column = None
        if weight_scales is not None:
            by_column = to_fp32(pypto.index_select(weight_scales, 0, tokens.load(self.slot_experts)))
        for first in range(0, hidden, step):
            shape = [size, top_k, min(step, hidden - first)]
            stored = pypto.view(gathered, shape, [0, 0, first])
            result = unscaled = stored if by_row is None else pypto.mul(stored, pypto.view(by_row, shape, [0, 0, 0]))
            if by_column is not None:
                scaled = pypto.mul(unscaled, pypto.view(by_column, shape, [0, 0, first]))
                result = to_fp32(cast(scaled, result_dtype(out)))
            weighted = pypto.mul(pypto.view(weights, shape, [0, 0, 0]), result)
            if self.blocks.is_listed:  # a slot with no expert reads the row of zeros, but its weight may be NaN
                weighted = pypto.where(pypto.eq(unscaled, 0.0), 0.0, weighted)
            total = add_in_order([pypto.view(weighted, [size, 1, shape[2]], [0, slot, 0]) for slot in range(top_k)])
            pypto.assemble(pypto.cast(total, out.dtype), [tokens.start, 0, first], out)
