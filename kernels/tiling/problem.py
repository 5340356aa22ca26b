"""What a tiling is chosen for: a kernel, its sizes and a range of token counts."""

import bisect
from typing import NamedTuple

MAX_TOKENS = 65536

# Upper ends of the token ranges. Each range is one compiled variant.
BUCKETS = (1, 4, 16, 32, 64, 128, 256, 512, MAX_TOKENS)

# Routed experts: the decode path, then the sorted path. Longer batches run in pieces of the last size.
EXPERT_BUCKETS = (4, 256, 1024, 2048)


class Problem(NamedTuple):
    op: str
    max_tokens: int
    hidden: int = 0
    experts: int = 0
    intermediate: int = 0
    # The cube's operands. For a gate: "half" if both are 16-bit, "fp32" if both are, "mixed" if one needs a cast.
    # For routed experts: the weights' type, then "+half" if the cube gets them as 16-bit, then the activation.
    operands: str = ""

    @property
    def typical_tokens(self) -> int:
        """The token count that a tiling for this range is designed and measured at."""
        return 1024 if self.max_tokens == MAX_TOKENS else self.max_tokens

    def __str__(self) -> str:
        sizes = zip("HEI", (self.hidden, self.experts, self.intermediate), strict=True)
        words = [self.op, *(f"{letter}={size}" for letter, size in sizes if size), self.operands]
        return " ".join(filter(None, words)) + f" T<={self.max_tokens}"


def bucket(num_tokens: int, buckets: tuple[int, ...] = BUCKETS) -> int:
    return buckets[bisect.bisect_left(buckets, num_tokens, hi=len(buckets) - 1)]
