"""The grouped matmul's sums: a block of tokens and a round of their slots at a time, as `grouped_plan` lays out."""

import functools
from dataclasses import dataclass

import pypto

from pypto_moe.kernels.blocks.experts import add_in_order
from pypto_moe.kernels.blocks.rows import Index, Rows, as_data, to_fp32
from pypto_moe.kernels.jit import across_inputs
from pypto_moe.kernels.sizes import SORTED_ROWS, SUMMED_SLOTS, tile_columns
from pypto_moe.kernels.tiling.problem import MAX_TOKENS

NO_ROW = MAX_TOKENS  # the place in `order` that names the row of zeros
TILE_ELEMENTS = 8192


@dataclass(frozen=True)
class Plan:
    order: pypto.Tensor  # as one row
    slot_ends: pypto.Tensor
    shifts: pypto.Tensor

    def rounds(self, tokens: Rows) -> pypto.SymbolicScalar:
        """As many as any of these tokens needs. At least 1, since a loop of no trips would leave them unwritten."""
        chunk, last = self.slot_ends.shape[0] - 1, tokens.valid - 1
        counts = [self.slot_ends[chunk, tokens.start + pypto.min(token, last)] for token in range(tokens.size)]
        return (functools.reduce(pypto.max, counts, 1) + SUMMED_SLOTS - 1) // SUMMED_SLOTS

    def rows_in(self, round: Index | None, start: Index, size: int) -> list[pypto.Tensor]:
        """For each slot of a round, the row that each of `size` tokens has there. None is round 0.

        The interpreter cannot pad this gather, so the plan goes on for a block after the last token.
        """
        shape, valid = [MAX_TOKENS // SORTED_ROWS, size], [self.shifts.shape[0], size]
        pypto.set_vec_tile_shapes(*shape)
        pypto.set_pass_options(sg_set_scope=2)
        left = to_fp32(pypto.view(self.slot_ends, shape, [0, start], valid_shape=valid))
        shift = pypto.view(self.shifts, shape, [0, start], valid_shape=valid)
        if round is not None:
            first = pypto.mul(
                pypto.expand_clone(as_data(round, MAX_TOKENS // SUMMED_SLOTS), [1, size]), float(SUMMED_SLOTS)
            )
            left, shift = pypto.sub(left, first), pypto.add(shift, first)
        # A slot is in the first chunk that ends after it. Shifts do not fall, so that chunk gives the least place.
        by_chunk = [
            pypto.where(pypto.ge(left, slot + 1.0), pypto.add(shift, float(slot)), float(NO_ROW))
            for slot in range(SUMMED_SLOTS)
        ]
        least = [pypto.amin(candidates, 0, True) for candidates in by_chunk]
        places = [_as_index(row) for row in least]
        pypto.set_pass_options(sg_set_scope=-1)
        return [self._rows_at(index) for index in places]

    def _rows_at(self, places: pypto.Tensor) -> pypto.Tensor:
        pypto.set_vec_tile_shapes(1, places.shape[0])
        return _as_index(to_fp32(pypto.index_select(self.order, 1, places)))

    def store_first_rows(self, start: Index, size: int, first_rows: pypto.Tensor) -> None:
        for rows, place in zip(self.rows_in(None, start, size), _places(start, first_rows), strict=True):
            pypto.assemble(rows, [place], first_rows)


def _as_index(row: pypto.Tensor) -> pypto.Tensor:
    size = row.shape[1]
    pypto.set_vec_tile_shapes(1, size)
    flat = pypto.reshape(row, [size])
    pypto.set_vec_tile_shapes(size)
    return pypto.cast(flat, pypto.DT_INT32)


def _places(token: Index, first_rows: pypto.Tensor) -> list[Index]:
    """`first_rows` has an equal part for each slot."""
    return [part + token for part in range(0, first_rows.shape[0], first_rows.shape[0] // SUMMED_SLOTS)]


def _sum(slots: list[pypto.Tensor], products: pypto.Tensor, tile_rows: int, merge: int) -> pypto.Tensor:
    # Without a scope, PyPTO would make a task of each gather.
    pypto.set_pass_options(sg_set_scope=1, vec_nbuffer_setting=across_inputs(merge))
    pypto.set_vec_tile_shapes(tile_rows, tile_columns(products.shape[1], TILE_ELEMENTS // tile_rows // 32 * 32))
    source = Rows(0, MAX_TOKENS + 1, products.shape[0]).load(products)  # a gather's source needs a fixed shape
    return add_in_order([pypto.index_select(source, 0, rows) for rows in slots])


def first_sum(tokens: Rows, first_rows: pypto.Tensor, products: pypto.Tensor) -> pypto.Tensor:
    """[tokens, n]: the sum of each token's rows in round 0."""
    places = _places(tokens.start, first_rows)
    slots = [pypto.view(first_rows, [tokens.size], [place], valid_shape=[tokens.valid]) for place in places]
    return _sum(slots, products, tile_rows=8, merge=2)


def later_sum(tokens: Rows, plan: Plan, round: Index, products: pypto.Tensor) -> pypto.Tensor:
    """The same for a later round, with no padding.

    PyPTO 0.2.0 gives a gather no address for part of an index from its own loop body, so a tile has all the tokens.
    Each task waits for every slot, so there are few.
    """
    return _sum(plan.rows_in(round, tokens.start, tokens.size), products, tile_rows=tokens.size, merge=8)
