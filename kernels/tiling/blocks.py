"""How the sorted path of the routed experts cuts their rows into blocks, for one layer and token range."""

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from pypto_moe.kernels.chips import Chip
from pypto_moe.kernels.sizes import GATHER_ROWS, MOST_LISTED_ROWS, round_up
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

    def rows_for(self, tokens: int) -> int:
        """The most that any routing gives, with the row of zeros and the padding of the last trip."""
        # The counting plan gives one row to a token that names an expert twice.
        pairs = tokens * (self.top_k if self.is_listed else min(self.top_k, self.experts))
        return 1 + pairs + min(self.experts, pairs) * (self.size - 1) + (self.per_trip - 1) * self.size

    @property
    def most_rows(self) -> int:
        return self.rows_for(self.capacity)


@functools.lru_cache(maxsize=256)
def blocks_for(chip: Chip, problem: Problem, layer: Layer, largest: int) -> Blocks:
    """`largest` is the tiling's block."""
    tokens, share = problem.max_tokens, min(layer.top_k / layer.all_experts, 1)
    load = tokens * share  # of an expert, on average
    size = min(round_up(math.ceil(load + 3 * load**0.5), GATHER_ROWS), largest)
    per_trip = 1
    if problem.intermediate <= NARROW_EXPERT and problem.format.allows_nz:
        # A cube core idles for some 5,000 cycles between tasks, which is about as long as a narrow expert takes.
        # So each core gets two tasks for each matmul: the first one's activation then runs beside the second.
        used = layer.local_experts * (1 - (1 - share) ** tokens)
        per_trip = min(max(round(used / (2 * chip.cube_cores)), 1), MOST_PER_TRIP)
    listed = Blocks(size, per_trip, True, tokens, layer.local_experts, layer.top_k)
    if tokens <= MOST_LISTED_TOKENS and listed.most_rows <= MOST_LISTED_ROWS:
        return listed
    return replace(listed, size=largest, per_trip=1, is_listed=False)
