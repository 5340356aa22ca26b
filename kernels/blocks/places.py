"""A fixed schedule for the routed experts of a few tokens.

The experts that the tokens use are listed in a fixed number of *places*. Each place runs its expert on all the tokens,
and each token then gathers its own rows. The cores read the list themselves, so the loops and tasks are the same for
every routing. A place past the end of the list has no valid rows or columns, and loads no weight. A single token needs
no list: each of its slots is a place.
"""

from dataclasses import dataclass

import pypto

from pypto_moe.kernels.blocks import planning
from pypto_moe.kernels.blocks.matmul import total
from pypto_moe.kernels.blocks.results import DROPPED, Slots
from pypto_moe.kernels.blocks.router import Router
from pypto_moe.kernels.blocks.rows import ONE_ROW, Index, Rows, as_data, counted, to_fp32
from pypto_moe.kernels.jit import given
from pypto_moe.kernels.sizes import ALIGNMENT, SORT_ELEMENTS, round_up
from pypto_moe.kernels.tiling.classes import PlacesTiling

# Two scopes, and so two tasks. On PyPTO 0.2.0, a broadcast along a row can take a pipe flag that a scatter holds.
ROUTING, LISTING = 1, 2


def _int32(x: pypto.Tensor) -> pypto.Tensor:
    return pypto.cast(x, pypto.DT_INT32)


@dataclass(frozen=True)
class Routes:
    """The tokens' experts and weights: what `router` makes of the logits, or else its two tensors as they are given."""

    router: Router
    logits: pypto.Tensor | None
    expert_map: pypto.Tensor
    experts: int
    num_tokens: Index
    tiling: PlacesTiling

    @property
    def may_drop(self) -> bool:
        """Whether a slot can have no expert."""
        return self.logits is None or given(self.expert_map) is not None

    @property
    def width(self) -> int:
        """Of a row with a column for "none" and one for each expert, which is sorted into a column for each place."""
        return round_up(max(self.experts + 1, self.tiling.places, self.router.routing.top_k), 8)

    def _parts(self) -> list[tuple[int, Rows]]:
        """As many tokens at a time as a sort can take, each with its first row.

        A reduction of no rows gives leftovers, so a part past the last token takes that token again.
        """
        size = min(1 << max(SORT_ELEMENTS // round_up(self.experts, ALIGNMENT), 1).bit_length() - 1, self.tiling.block)
        if self.tiling.block == 1:
            return [(0, ONE_ROW)]
        starts = {first: first and pypto.min(first, self.num_tokens - 1) for first in range(0, self.tiling.block, size)}
        return [(first, Rows.at(start, size, self.num_tokens)) for first, start in starts.items()]

    def _tile(self, rows: Rows) -> None:
        pypto.set_vec_tile_shapes(rows.size, round_up(self.width, ALIGNMENT))

    def _of(self, rows: Rows) -> tuple[pypto.Tensor, pypto.Tensor]:
        """Each slot's weight, and its expert's column."""
        self._tile(rows)
        if self.logits is None:
            weights, ids = rows.load(self.router.topk_weights), rows.load(self.router.topk_ids)
        else:
            weights, ids = self.router.route(rows, total([rows.load(self.logits)]), rows.size)
            self._tile(rows)
        if not self.may_drop:
            return weights, pypto.add(to_fp32(ids), 1.0)
        columns = planning.expert_columns(rows, ids, self.expert_map, self.experts)
        return pypto.where(pypto.ge(columns, 1.0), weights, DROPPED), columns

    def _used(self, parts: list[tuple[int, Rows]], columns: list[pypto.Tensor]) -> pypto.Tensor:
        """A row with 1 in the column of each expert that a token uses, and 0 in all others."""
        used = pypto.mul(counted(self.width), 0.0)
        for (first, rows), own in zip(parts, columns, strict=True):
            # PyPTO 0.2.0 gives equal tiles of a `full` one buffer, and the chip scatters in place.
            marks = pypto.scatter(rows.full(self.width, -1.0 - first), 1, _int32(own), 1.0)
            used = pypto.maximum(used, marks if rows.size == 1 else pypto.amax(marks, 0, True))
        return pypto.minimum(used, counted(self.width))

    def _first_rows(self, parts: list[tuple[int, Rows]], columns: list[pypto.Tensor]) -> list[pypto.Tensor]:
        """For each slot, the first row of its expert's place."""
        if self.tiling.block == 1:
            return [counted(columns[0].shape[1])]
        pypto.set_pass_options(sg_set_scope=LISTING)
        places = planning.totals_so_far(self._used(parts, columns))
        self._tile(parts[0][1])
        by_expert = pypto.mul(pypto.maximum(pypto.sub(places, 1.0), 0.0), float(self.tiling.block))
        return [
            pypto.gather(rows.repeat(by_expert), 1, _int32(own)) for (_, rows), own in zip(parts, columns, strict=True)
        ]

    def store_slots(self, slots: Slots) -> None:
        pypto.set_pass_options(sg_set_scope=ROUTING)
        parts = self._parts()
        weights, columns = zip(*(self._of(rows) for _, rows in parts), strict=True)
        for (first, _), weight, column in zip(parts, weights, columns, strict=True):
            pypto.assemble(weight, [first, 0], slots.weights)
            pypto.assemble(planning.zero_based(column), [first, 0], slots.experts)
        for (first, _), first_rows in zip(parts, self._first_rows(parts, list(columns)), strict=True):
            pypto.assemble(_int32(first_rows), [first, 0], slots.rows)

    def _listed(self) -> pypto.Tensor:
        """A row with each place's column, or 0 for a place that is unused."""
        parts = self._parts()
        columns = [self._of(rows)[1] for _, rows in parts]
        if self.tiling.block == 1:
            return columns[0]
        if len(parts) > 1:  # a single part has finished its broadcasts before its scatter
            pypto.set_pass_options(sg_set_scope=LISTING)
        # The sort takes the largest first, so it gets the columns counted from the other end.
        used, end = self._used(parts, columns), self.experts + 1.0
        keys = pypto.mul(used, pypto.add(pypto.mul(counted(self.width), -1.0), end))
        falling = pypto.topk(keys, round_up(self.tiling.places, 8), -1, True)[0]
        return pypto.mul(pypto.add(pypto.mul(falling, -1.0), end), pypto.minimum(falling, 1.0))

    def experts_of(self, trip: Index) -> list[tuple[Index, Index]]:
        """The expert of each of a trip's places, and whether that place is used.

        Each trip routes the tokens again, on a vector core that would be idle, which saves a stage. Its places lie
        `trips` apart, so that the unused ones at the end of the list are spread evenly.
        """
        pypto.set_pass_options(sg_set_scope=ROUTING)
        listed, tiling = self._listed(), self.tiling
        steps = pypto.minimum(counted(round_up(tiling.group, 8)), tiling.group - 1.0)
        from_one = pypto.gather(as_data(trip + 1, tiling.trips), 1, _int32(pypto.mul(steps, 0.0)))  # no broadcast
        own = pypto.add(pypto.sub(pypto.mul(steps, float(tiling.trips)), 1.0), from_one)
        found = _int32(pypto.gather(listed, 1, _int32(pypto.minimum(own, listed.shape[1] - 1.0))))
        columns = [found[0, place] for place in range(tiling.group)]  # read in this task. Elsewhere they cost a stage
        pypto.set_pass_options(sg_set_scope=-1)
        return [(pypto.max(column, 1) - 1, pypto.min(column, 1)) for column in columns]
