"""The named choices that a tiling is built from. Every option fits the chip's buffers, given those before it."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from pypto_moe.kernels.chips import ASCEND_910, Chip
from pypto_moe.kernels.sizes import (
    ALIGNMENT,
    L1_BYTES,
    MAX_REDUCTION_ROWS,
    VECTOR_ELEMENTS,
    ceil_div,
    round_up,
    tile_columns,
)
from pypto_moe.kernels.tiling.classes import MatmulTiling

Choose = Callable[[str, Sequence[int], int], int]  # (name, legal options in order, preferred option) -> option

L0_BYTES = 64 * 1024
POWERS_OF_TWO = tuple(1 << exponent for exponent in range(13))
SPLITS = (1, 2, 4, 5, 8, 10)


class Space(NamedTuple):
    chip: Chip
    choose: Choose

    def pick(self, name: str, options: Iterable[int], wanted: float) -> int:
        ordered = sorted(set(options))
        return self.choose(name, ordered, min(ordered, key=lambda option: max(option / wanted, wanted / option)))

    def room(self, elements: int) -> int:
        """So many elements of a 910's vector buffer, scaled to this chip's."""
        return elements * self.chip.vector_buffer // ASCEND_910.vector_buffer

    def task_rows(self, name: str, block: int, width: int, wanted: float, room: int = VECTOR_ELEMENTS) -> int:
        most = min(block, MAX_REDUCTION_ROWS, max(self.room(room) // tile_columns(width), 1))
        return self.pick(name, [rows for rows in POWERS_OF_TWO if rows <= most], wanted)

    def widths(self, m: int, outer: int, item_bytes: int, parts: Iterable[int], k_unit: int = ALIGNMENT) -> set[int]:
        """The widths of a cube tile that cut `outer` into so many parts, or into more where that would be too wide."""
        step, padded_m = max(16, ALIGNMENT // item_bytes), round_up(m, ALIGNMENT)
        widest = min(self.chip.accumulator_buffer // 4 // padded_m, L0_BYTES // (k_unit * item_bytes)) // step * step
        return {min(round_up(ceil_div(outer, count), step), widest) for count in parts}

    def matmul(
        self,
        name: str,
        block: int,
        inner: int,
        outer: int,
        item_bytes: int,
        tasks: float,
        wanted_splits: int | None = 1,
        k_unit: int = ALIGNMENT,
    ) -> MatmulTiling:
        """Tiles for a [block, inner] x [inner, outer] product that is best spread over about `tasks` cores.

        With `wanted_splits` None, the inner axis stays whole.
        """
        m = max(block, 16)
        splits = self.pick(f"{name}.splits", split_options(inner) if wanted_splits else (1,), wanted_splits or 1)
        parts = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, self.chip.cube_cores)
        n = self.pick(f"{name}.n", self.widths(m, outer, item_bytes, parts, k_unit), outer * splits / tasks)

        depth = round_up(ceil_div(inner, splits), ALIGNMENT)
        k_step = 128 if depth > 512 else k_unit
        deepest = L1_BYTES // ((round_up(m, ALIGNMENT) + n) * item_bytes) // k_step * k_step
        loads = ceil_div(depth, deepest) * self.pick(f"{name}.loads", (1, 2), 1)
        return MatmulTiling(m, n, round_up(ceil_div(depth, loads), k_step), splits)


def split_options(inner: int) -> list[int]:
    return [splits for splits in SPLITS if splits == 1 or inner >= 512 * splits]
