"""How the sorted path of the routed experts cuts their rows into blocks, for one layer and token range."""

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from pypto_moe.kernels.chips import Chip
from pypto_moe.kernels.sizes import GATHER_ROWS, MOST_LISTED_ROWS, ceil_div, round_up
from pypto_moe.kernels.tiling.classes import FfnTiling
from pypto_moe.kernels.tiling.problem import Problem
from pypto_moe.kernels.tiling.space import NARROW_EXPERT

MOST_LISTED_TOKENS = 64  # beyond this, the scatters that list the rows take too long for one task
MOST_PER_TRIP = 6  # PyPTO compiles each block of a loop trip


class Layer(NamedTuple):
    local_experts: int
    all_experts: int
    top_k: int


@dataclass(frozen=True)
class Blocks:
    size: int  # rows
    per_trip: int  # blocks in one loop trip. Each of its stages is then one task
    is_listed: bool  # the plan lists each row's token and each block's expert
    capacity: int  # tokens
    experts: int
    top_k: int
    tiles_per_task: int  # times the tiling's `cube_merge`

    def rows_for(self, tokens: int) -> int:
        """The most that any routing gives, with the row of zeros and the padding of the last trip."""
        # The counting plan gives one row to a token that names an expert twice.
        pairs = tokens * (self.top_k if self.is_listed else min(self.top_k, self.experts))
        return 1 + pairs + min(self.experts, pairs) * (self.size - 1) + (self.per_trip - 1) * self.size

    @property
    def most_rows(self) -> int:
        return self.rows_for(self.capacity)


@functools.lru_cache(maxsize=256)
def blocks_for(chip: Chip, problem: Problem, layer: Layer, tiling: FfnTiling) -> Blocks:
    tokens, share = problem.max_tokens, min(layer.top_k / layer.all_experts, 1)
    load = tokens * share  # of an expert, on average
    size = min(round_up(math.ceil(load + 3 * load**0.5), GATHER_ROWS), tiling.block)
    used = layer.local_experts * (1 - (1 - share) ** tokens)
    # A cube core idles for some 5,000 cycles between tasks, so they should be few. But each core needs two for each
    # matmul, so that the first one's activation runs beside the second.
    per_core = 0 if problem.format.needs_widening else used / (2 * chip.cube_cores)
    if problem.intermediate <= NARROW_EXPERT:
        per_trip, tiles = min(max(round(per_core), 1), MOST_PER_TRIP), 1
    else:
        per_trip, tiles = 1, 2 if per_core * ceil_div(problem.up_width, tiling.up.n) >= 2 * tiling.cube_merge else 1
    listed = Blocks(size, per_trip, True, tokens, layer.local_experts, layer.top_k, per_trip * tiles)
    if tokens <= MOST_LISTED_TOKENS and listed.most_rows <= MOST_LISTED_ROWS:
        return listed
    return replace(listed, size=tiling.block, per_trip=1, is_listed=False, tiles_per_task=tiles)
