"""What a kernel computes, as compile-time values. Each distinct value is one compiled variant.

Scoring functions, activations and formats are closed sets. The kernels and the reference look their members up by name.
"""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass, fields
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

MX_STEP = 64  # MX scales come in pairs, each for 32 values

Function = TypeVar("Function", bound=Callable[..., Any])


class ActivationKind(NamedTuple):
    is_gated: bool  # `w13` then has two columns for each of the intermediate axis, the gate's first
    in_configs: tuple[str, ...] = ()  # the values of `hidden_act` that mean it


SCORING_FUNCTIONS = ("sigmoid", "softmax", "sqrtsoftplus")
GROUP_SCORES = ("top2_sum", "max")
ACTIVATIONS = {
    "swiglu": ActivationKind(True, ("silu", "swish")),
    "gelu": ActivationKind(False),
    "situ": ActivationKind(True, ("situ",)),
}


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

    def keywords(self) -> dict[str, Any]:
        """As `select_experts` and `moe_fusion` take it."""
        return {
            "top_k": self.top_k,
            "renormalize": self.renormalize,
            "topk_group": self.kept_groups,
            "num_expert_group": self.groups,
            "scoring_func": self.scoring,
            "group_score": self.group_score,
            "routed_scaling_factor": self.factor,
        }


def usual_group_score(has_bias: bool) -> str:
    return "top2_sum" if has_bias else "max"


@dataclass(frozen=True, kw_only=True)
class Activation:
    """What comes between an expert's two matmuls.

    Each number is a keyword of the ops and a field of `config.json`, and belongs to the activation in its name.
    """

    name: str = "swiglu"
    swiglu_limit: float | None = None
    swiglu_alpha: float = 1.0
    swiglu_beta: float = 0.0
    situ_beta: float = 4.0
    situ_linear_beta: float | None = None

    def __post_init__(self) -> None:
        require_member("activation", self.name, ACTIVATIONS)
        for number in ("swiglu_limit", "situ_beta", "situ_linear_beta"):
            if (value := getattr(self, number)) is not None and not value > 0:
                raise ValueError(f"{number} must be positive{' or None' * (number != 'situ_beta')}, got {value}")
        for number, default in ACTIVATION_NUMBERS.items():
            if (owner := number.partition("_")[0]) != self.name and getattr(self, number) != default:
                raise ValueError(f"activation must be {owner!r} with {number}, got {self.name!r}")

    @classmethod
    def from_keywords(cls, activation: str = "swiglu", **numbers: Any) -> "Activation":
        if unknown := numbers.keys() - ACTIVATION_NUMBERS.keys():
            raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
        return cls(name=activation, **numbers)

    def keywords(self) -> dict[str, Any]:
        """As the ops with an FFN take it."""
        return {"activation": self.name} | {number: getattr(self, number) for number in ACTIVATION_NUMBERS}

    def up_width(self, intermediate: int) -> int:
        return intermediate * (2 if ACTIVATIONS[self.name].is_gated else 1)


ACTIVATION_NUMBERS: dict[str, Any] = {field.name: field.default for field in fields(Activation)[1:]}


def takes_activation(function: Function) -> Function:
    """Spell out a function's `**activation` in its signature, for `help` and for editors."""
    signature, keywords = inspect.signature(function), Activation().keywords()
    *own, _ = signature.parameters.values()
    spelled = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=value) for name, value in keywords.items()
    ]
    vars(function)["__signature__"] = signature.replace(parameters=[*own, *spelled])
    return function


class Number(Enum):
    """How an operand of a matmul holds its values."""

    INT8 = "int8"
    FP8 = "fp8"  # e4m3, which only a 950's cube reads
    SOFT_FP8 = "fp8_bytes"  # e4m3 values that vector code hands to the cube as FLOAT16
    MXFP8 = "mxfp8"  # e4m3 with a power of two for each 32 values along the inner axis, which only a 950 reads
    FLOAT16 = "half"  # bf16 or fp16, like the hidden states
    INT4 = "int4"  # two to a byte, which only the grouped matmul takes


class Format(Enum):
    """The operands of an expert's matmuls. A member of an enum stays the same object when a worker unpickles it."""

    W8A8 = Number.INT8, Number.INT8
    W8A16 = Number.INT8, Number.FLOAT16
    W4A8 = Number.INT4, Number.INT8
    FP8 = Number.FP8, Number.FP8
    SOFT_FP8 = Number.SOFT_FP8, Number.SOFT_FP8
    FP8_A16 = Number.SOFT_FP8, Number.FLOAT16
    UNQUANTIZED = Number.FLOAT16, Number.FLOAT16
    MXFP8 = Number.MXFP8, Number.MXFP8
    MXFP8_ROUNDED_UP = Number.MXFP8, Number.MXFP8, True

    def __init__(self, weight: Number, activation: Number, rounds_up: bool = False) -> None:
        """`rounds_up` is about the exponent of an MX block of activations."""
        self.weight, self.activation, self.rounds_up = weight, activation, rounds_up

    @property
    def cube_bytes(self) -> int:
        """Of one element, as the cube reads it."""
        return 1 if self.activation in (Number.INT8, Number.FP8, Number.MXFP8) else 2

    @cached_property
    def needs_widening(self) -> bool:
        """Whether vector code must first widen the weights to the cube's operands. Such weights cannot be NZ."""
        return self.cube_bytes > 1 and self.weight is not Number.FLOAT16

    def scale_shape(self, *weight_shape: int) -> tuple[int, ...] | None:
        """For a weight [..., in, out]. None if it has no scales."""
        if self.weight is Number.MXFP8:
            return weight_shape[0] // MX_STEP, weight_shape[1], 2
        return None if self.weight is Number.FLOAT16 else (*weight_shape[:-2], weight_shape[-1])

    @property
    def tiled_as(self) -> "Format":
        """Formats that differ only in how they round share their tilings."""
        return {SOFT_FP8: FP8_A16, MXFP8_ROUNDED_UP: MXFP8}.get(self, self)


W8A8, W8A16, W4A8, FP8, SOFT_FP8, FP8_A16, UNQUANTIZED, MXFP8, MXFP8_ROUNDED_UP = Format
