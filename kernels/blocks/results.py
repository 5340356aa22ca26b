"""The rows that the routed experts write, and each token's weighted sum of them."""

from dataclasses import dataclass, replace

import pypto

from pypto_moe.kernels.blocks.experts import add_in_order, result_dtype
from pypto_moe.kernels.blocks.rows import Index, Rows, cast, to_fp32
from pypto_moe.kernels.sizes import ALIGNMENT, VECTOR_ELEMENTS, round_up, tile_columns

FINISHED_BF16_ELEMENTS = 16 * 1024  # of a tile. Such rows need the fewest temporaries
LONGEST_CHAIN = 12  # of additions. For a 950, PyPTO's time to compile such a chain doubles with each one
DROPPED = -(2.0**127)  # stands for the weight of a slot with no expert


def _per_slot(column: pypto.Tensor, width: int) -> pypto.Tensor:
    shape = [*column.shape[:2], width]
    return pypto.expand_clone(column, shape, valid_shape=shape)


def tokens_per_task(top_k: int) -> int:
    """Two, unless their chain of additions would take minutes to compile."""
    return 2 if top_k <= 16 else 1


def _add_slots(terms: list[pypto.Tensor]) -> pypto.Tensor:
    """In order. Only a single token's chain is cut: from PyPTO 9.1, this `where` is wrong for a second one."""
    if len(terms) <= LONGEST_CHAIN or terms[0].shape[0] > 1:
        return add_in_order(terms)
    total = add_in_order(terms[:LONGEST_CHAIN])
    copy = pypto.where(pypto.ge(total, 0.0), total, total)  # PyPTO would drop a `clone`
    return _add_slots([copy, *terms[LONGEST_CHAIN:]])


@dataclass(frozen=True)
class Slots:
    """What a plan says of each token's slots."""

    rows: pypto.Tensor  # [T, K]: where each one's result is
    experts: pypto.Tensor
    weights: pypto.Tensor  # the sums take it as [T, K, 1]
    marks_dropped: bool = False  # a slot with no expert has the weight DROPPED, and any row
    keeps_dropped_weights: bool = False  # or it has the row of zeros, and any weight


@dataclass(frozen=True)
class Results:
    """The experts may store their rows as the last matmul gave them. Scaling those here saves a stage of many tasks."""

    slots: Slots
    rows: pypto.Tensor
    row_scales: pypto.Tensor | None  # a column
    weight_scales: pypto.Tensor | None  # a row for each expert

    def with_weights(self, weights: pypto.Tensor) -> "Results":
        return replace(self, slots=replace(self.slots, weights=weights))

    def part(self, row: Index, height: int, first: int, width: int) -> "Results":
        """Only `height` rows from `row`, and `width` columns from `first`."""
        scales, by_row = self.weight_scales, self.row_scales
        return Results(
            self.slots,
            pypto.view(self.rows, [height, width], [row, first]),
            None if by_row is None else pypto.view(by_row, [height, 1], [row, 0]),
            None if scales is None else pypto.view(scales, [scales.shape[0], width], [0, first]),
        )

    def _room(self) -> int:
        """The elements of a tile."""
        if self.weight_scales is not None:
            return VECTOR_ELEMENTS // 2
        masks = self.slots.marks_dropped or self.slots.keeps_dropped_weights
        return FINISHED_BF16_ELEMENTS if self.rows.dtype == pypto.DT_BF16 and not masks else VECTOR_ELEMENTS

    def sums(self, tokens: Rows, dtype: pypto.DataType) -> list[tuple[int, pypto.Tensor]]:
        """Weight the results of a few tokens, and add each token's in slot order.

        Returns tiles [tokens, 1, columns] of `dtype`, each with its first column.
        """
        slots, size, top_k, hidden = self.slots, tokens.size, self.slots.rows.shape[1], self.rows.shape[1]
        step = min(tile_columns(hidden, self._room() // (size * top_k)), hidden)
        pypto.set_vec_tile_shapes(size, top_k, round_up(step, ALIGNMENT))
        # A broadcast along rows takes a pipe flag that PyPTO also hands to gathers, and a flag that is set twice can
        # hang the core. So these tokens, which are one task, share their broadcasts, and those come before all else.
        shape = [size, top_k, 1]
        weights = _per_slot(pypto.view(slots.weights, shape, [tokens.start, 0, 0], valid_shape=shape), step)
        places = tokens.load(slots.rows)
        by_row = None if self.row_scales is None else _per_slot(pypto.index_select(self.row_scales, 0, places), step)
        gathered = to_fp32(pypto.index_select(self.rows, 0, places))
        by_column = None
        if self.weight_scales is not None:
            by_column = to_fp32(pypto.index_select(self.weight_scales, 0, tokens.load(slots.experts)))
        tiles = []
        for first in range(0, hidden, step):
            shape = [size, top_k, min(step, hidden - first)]
            stored = pypto.view(gathered, shape, [0, 0, first])
            result = unscaled = stored if by_row is None else pypto.mul(stored, pypto.view(by_row, shape, [0, 0, 0]))
            if by_column is not None:
                scaled = pypto.mul(unscaled, pypto.view(by_column, shape, [0, 0, first]))
                result = to_fp32(cast(scaled, result_dtype(dtype)))
            factors = pypto.view(weights, shape, [0, 0, 0])
            weighted = pypto.mul(factors, result)
            if slots.marks_dropped:
                weighted = pypto.where(pypto.eq(factors, DROPPED), 0.0, weighted)
            elif slots.keeps_dropped_weights:  # which may be NaN
                weighted = pypto.where(pypto.eq(unscaled, 0.0), 0.0, weighted)
            total = _add_slots([pypto.view(weighted, [size, 1, shape[2]], [0, slot, 0]) for slot in range(top_k)])
            tiles.append((first, pypto.cast(total, dtype)))
        return tiles
