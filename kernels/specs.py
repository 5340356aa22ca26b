"""What a kernel computes, as compile-time values. Each distinct value is one compiled variant.

Scoring functions, activations and formats are closed sets. The kernels and the reference look their members up by name.
"""

from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum

SCORING_FUNCTIONS = ("sigmoid", "softmax", "sqrtsoftplus")
GROUP_SCORES = ("top2_sum", "max")
ACTIVATIONS = {"swiglu": 2, "gelu": 1}  # the columns of w13 for each of the intermediate axis


def require_member(what: str, name: object, members: Collection[object]) -> None:
    if name not in tuple(members):
        raise ValueError(f"{what} must be {' or '.join(map(repr, members))}, got {name!r}")


@dataclass(frozen=True, kw_only=True)
class Routing:
    """How logits become expert ids and weights."""

    top_k: int
    scoring: str = "sigmoid"
    renormalize: bool = True
    groups: int = 1  # 1 when no group can be excluded
    kept_groups: int = 1
    group_score: str = "max"
    factor: float = 1.0

    def __post_init__(self) -> None:
        require_member("scoring_func", self.scoring, SCORING_FUNCTIONS)
        require_member("group_score", self.group_score, GROUP_SCORES)


@dataclass(frozen=True, kw_only=True)
class Activation:
    """What comes between an expert's two matmuls. The three numbers are SwiGLU's."""

    name: str = "swiglu"
    limit: float | None = None
    alpha: float = 1.0
    beta: float = 0.0

    def __post_init__(self) -> None:
        require_member("activation", self.name, ACTIVATIONS)
        if self.limit is not None and not self.limit > 0:
            raise ValueError(f"swiglu_limit must be positive or None, got {self.limit}")
        if self.name != "swiglu" and (self.limit, self.alpha, self.beta) != (None, 1.0, 0.0):
            raise ValueError(f"activation must be 'swiglu' with swiglu_limit, alpha or beta, got {self.name!r}")

    def up_width(self, intermediate: int) -> int:
        return intermediate * ACTIVATIONS[self.name]


class Number(Enum):
    """How an operand of a matmul holds its values."""

    INT8 = "int8"
    FP8 = "fp8"  # e4m3, which only a 950's cube reads
    SOFT_FP8 = "fp8_bytes"  # e4m3 values that vector code hands to the cube as FLOAT16
    FLOAT16 = "half"  # bf16 or fp16, like the hidden states


@dataclass(frozen=True, kw_only=True)
class Format:
    """The operands of an expert's matmuls."""

    name: str
    weight: Number
    activation: Number

    @property
    def cube_bytes(self) -> int:
        """Of one element, as the cube reads it."""
        return 1 if self.activation in (Number.INT8, Number.FP8) else 2

    @property
    def allows_nz(self) -> bool:
        """Only the cube reads NZ. A weight that is narrower than the cube's operands goes through vector code first."""
        return self.cube_bytes == 1 or self.weight is Number.FLOAT16

    @property
    def table_key(self) -> str:
        return self.weight.value + ("" if self.allows_nz else "+half")


W8A8 = Format(name="w8a8", weight=Number.INT8, activation=Number.INT8)
W8A16 = Format(name="w8a16", weight=Number.INT8, activation=Number.FLOAT16)
FP8 = Format(name="fp8", weight=Number.FP8, activation=Number.FP8)
SOFT_FP8 = Format(name="soft-fp8", weight=Number.SOFT_FP8, activation=Number.SOFT_FP8)
FP8_A16 = Format(name="fp8-a16", weight=Number.SOFT_FP8, activation=Number.FLOAT16)
UNQUANTIZED = Format(name="none", weight=Number.FLOAT16, activation=Number.FLOAT16)
FORMATS = {format.name: format for format in (W8A8, W8A16, FP8, SOFT_FP8, FP8_A16, UNQUANTIZED)}
