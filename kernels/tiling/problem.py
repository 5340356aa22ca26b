"""What a tiling is chosen for: a kernel, its sizes and a range of token counts."""

import bisect
import itertools
from typing import NamedTuple

from pypto_moe.kernels.specs import ACTIVATIONS, FORMATS, W8A8, Activation, Format

MAX_TOKENS = 65536

# Upper ends of the token ranges. Each range is one compiled variant, which takes much device memory for good. So only
# captured calls have fine ranges, and eager calls share two.
BUCKETS = (1, 4, 16, 32, 64, 128, 256, 512, MAX_TOKENS)
EAGER_BUCKETS = (64, MAX_TOKENS)

# Routed experts: the decode path, then the sorted path. Longer batches run in pieces of the last size.
EXPERT_BUCKETS = (4, 16, 64, 256, 1024, 2048)
EAGER_EXPERT_BUCKETS = (256, 2048)


# A gate's operands, as tables name them, and the bytes of each element that the cube reads.
BOTH_16_BIT, BOTH_FP32, MIXED = "half", "fp32", "mixed"
GATE_BYTES = {BOTH_16_BIT: 2, BOTH_FP32: 4, MIXED: 4}
INT8_WEIGHTS, INT4_WEIGHTS = "int8", "int4"  # of the grouped matmul


class Operands(NamedTuple):
    """What a kernel's cube multiplies."""

    gate: str = ""
    format: Format | None = None  # None is W8A8 in a shared expert
    activation: str = ""

    @property
    def key(self) -> str:
        return " ".join(filter(None, (self.gate, self.format.table_key if self.format else "", self.activation)))


_FFNS = [(None, ""), *itertools.product(FORMATS.values(), ACTIVATIONS)]
_OPERANDS = {Operands(gate, *ffn).key: Operands(gate, *ffn) for gate in ("", *GATE_BYTES) for ffn in _FFNS}


class Problem(NamedTuple):
    op: str
    max_tokens: int
    hidden: int = 0
    experts: int = 0
    intermediate: int = 0
    operands: str = ""  # an `Operands.key`, or the grouped matmul's weights

    @property
    def gate_bytes(self) -> int:
        return GATE_BYTES[_OPERANDS[self.operands].gate]

    @property
    def casts_for_gate(self) -> bool:
        return _OPERANDS[self.operands].gate == MIXED

    @property
    def format(self) -> Format:
        return _OPERANDS[self.operands].format or W8A8

    @property
    def up_width(self) -> int:
        return Activation(name=_OPERANDS[self.operands].activation or "swiglu").up_width(self.intermediate)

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
