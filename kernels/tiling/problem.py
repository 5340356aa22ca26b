"""What a tiling is chosen for: a kernel, its sizes and a range of token counts."""

import bisect
from enum import Enum
from typing import NamedTuple

from pypto_moe.kernels.specs import W8A8, Activation, Format

MAX_TOKENS = 65536

# Upper ends of the token ranges. Each range is one compiled variant, which takes much device memory for good. So only
# captured calls have fine ranges, and eager calls share two.
BUCKETS = (1, 4, 16, 32, 64, 128, 256, 512, MAX_TOKENS)
EAGER_BUCKETS = (64, MAX_TOKENS)

# Routed experts: the decode path, then the sorted path. Longer batches run in pieces of the last size.
EXPERT_BUCKETS = (4, 16, 64, 256, 1024, 2048)
EAGER_EXPERT_BUCKETS = (256, 2048)
FIXED_BUCKETS = (1, 4, 16)  # of the fixed schedule, which takes these ranges where a rank holds every expert


class GateOperands(Enum):
    BOTH_16_BIT = "half"
    BOTH_FP32 = "fp32"
    MIXED = "mixed"  # vector code casts one of them to fp32 first


class Operands(NamedTuple):
    """What a kernel's cube multiplies."""

    gate: GateOperands | None = None
    format: Format | None = None  # None is W8A8 with SwiGLU, in a shared expert
    activation: str | None = None

    def __str__(self) -> str:
        """As tuning tables spell it."""
        weights = self.format and self.format.weight.value + ("+half" if self.format.needs_widening else "")
        return " ".join(filter(None, (self.gate and self.gate.value, weights, self.activation)))


class Problem(NamedTuple):
    op: str
    max_tokens: int
    hidden: int = 0
    experts: int = 0  # for `moe_layer`, the most that its tokens can use
    intermediate: int = 0
    operands: Operands = Operands()

    @property
    def gate_bytes(self) -> int:
        return 2 if self.operands.gate is GateOperands.BOTH_16_BIT else 4

    @property
    def casts_for_gate(self) -> bool:
        return self.operands.gate is GateOperands.MIXED

    @property
    def format(self) -> Format:
        return self.operands.format or W8A8

    @property
    def up_width(self) -> int:
        return Activation(name=self.operands.activation or "swiglu").up_width(self.intermediate)

    @property
    def typical_tokens(self) -> int:
        """The token count that a tiling for this range is designed and measured at."""
        return 1024 if self.max_tokens == MAX_TOKENS else self.max_tokens

    def __str__(self) -> str:
        sizes = zip("HEI", (self.hidden, self.experts, self.intermediate), strict=True)
        words = [self.op, *(f"{letter}={size}" for letter, size in sizes if size), str(self.operands)]
        return " ".join(filter(None, words)) + f" T<={self.max_tokens}"


def bucket(num_tokens: int, buckets: tuple[int, ...] = BUCKETS) -> int:
    return buckets[bisect.bisect_left(buckets, num_tokens, hi=len(buckets) - 1)]
