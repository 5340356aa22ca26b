"""Compile-time arguments of the kernels. Each distinct value is one compiled variant."""

from dataclasses import dataclass

ALIGNMENT = 32  # elements: 32 bytes even of int8
MAX_TILE_COLUMNS = 8192  # one fp32 row and its temporaries fit the vector buffer
MAX_REDUCTION_ROWS = 128  # the chip allows 255


def ceil_div(value: int, step: int) -> int:
    return -(-value // step)


def round_up(value: int, step: int) -> int:
    return ceil_div(value, step) * step


def tile_columns(width: int) -> int:
    """Columns of a vector tile that covers `width` in as few equal parts as fit."""
    return round_up(ceil_div(width, ceil_div(width, MAX_TILE_COLUMNS)), ALIGNMENT)


@dataclass(frozen=True)
class Routing:
    """How logits become expert ids and weights."""

    top_k: int
    renormalize: bool
    scoring: str  # "sigmoid" or "softmax"
    groups: int  # 1 when no group can be excluded
    kept_groups: int
    group_score: str  # "top2_sum" or "max"
    factor: float
    has_bias: bool
    weights_column: int = 0  # where the K results start in their output buffers
    ids_column: int = 0


@dataclass(frozen=True)
class MatmulTiling:
    """One cube task computes an m x n tile over 1 / `splits` of the inner axis, loading `k` of it at a time."""

    m: int
    n: int
    k: int
    splits: int = 1


@dataclass(frozen=True)
class GateTiling:
    block: int  # tokens in one loop trip
    cast_rows: int  # rows of a task that widens hidden states to fp32
    gate: MatmulTiling
    logit_rows: int  # rows of a task that adds up the splits


@dataclass(frozen=True)
class RouterTiling:
    block: int  # tokens in one loop trip, which is one task


@dataclass(frozen=True)
class FfnTiling:
    block: int  # tokens in one loop trip
    quant_rows: int  # rows of a task that quantises hidden states
    up: MatmulTiling
    act_rows: int  # rows of a task that dequantises, activates and quantises again
    down: MatmulTiling
    out_rows: int  # tile that dequantises the result
    out_columns: int
    merge: int  # vector tiles in one task: the scheduler's cost is per task


@dataclass(frozen=True)
class FusionTiling(FfnTiling):
    gate: MatmulTiling
    logit_rows: int  # rows of a task that adds up the gate's splits and routes
