"""Compile-time arguments of the kernels. Each distinct value is one compiled variant."""

from dataclasses import dataclass

ALIGNMENT = 32  # elements: 32 bytes even of int8
MAX_TILE_COLUMNS = 8192  # one fp32 row and its temporaries fit the vector buffer
VECTOR_ELEMENTS = 12 * 1024  # fp32 elements of a tile whose temporaries still fit the vector buffer
MAX_REDUCTION_ROWS = 128  # the chip allows 255
COMBINE_BLOCK = 32  # tokens whose routed results are added up in one loop trip


def ceil_div(value: int, step: int) -> int:
    return -(-value // step)


def round_up(value: int, step: int) -> int:
    return ceil_div(value, step) * step


def tile_columns(width: int, most: int = MAX_TILE_COLUMNS) -> int:
    """Columns of a vector tile that covers `width` in as few equal parts as fit."""
    return round_up(ceil_div(width, ceil_div(width, most)), ALIGNMENT)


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
    cube_merge: int  # cube tiles in one task


@dataclass(frozen=True)
class FusionTiling(FfnTiling):
    gate: MatmulTiling
    logit_rows: int  # rows of a task that adds up the gate's splits and routes


@dataclass(frozen=True)
class Experts:
    """How an expert network computes."""

    activation: str = "swiglu"  # or "gelu", which has no gate
    weights: str = "int8"  # "int8", "fp8" (the 950's own type), "fp8_bytes" (decoded in the kernel) or "half"
    quantize: bool = True  # activations take the weights' 8-bit type
    smooth_up: bool = False
    smooth_down: bool = False

    @property
    def is_widened(self) -> bool:
        """Whether vector code turns the weights into 16-bit before the cube reads them."""
        return self.weights == "fp8_bytes" or (self.weights == "int8" and not self.quantize)


@dataclass(frozen=True)
class Plan:
    """Sizes of the tables that sort tokens by expert."""

    experts: int  # on this rank
    has_map: bool
    block: int  # each expert gets a multiple of this many sorted rows


@dataclass(frozen=True)
class Grouped:
    """What a grouped matmul is given."""

    int4: bool
    has_scale: bool
    has_bias: bool
    has_offset: bool
    has_token_scale: bool
    has_logit: bool
    shared_weight: float | None  # None without a shared input


@dataclass(frozen=True)
class GroupedTiling:
    block: int  # rows of one group in one loop trip
    product: MatmulTiling
    merge: int  # cube tiles in one task, which then load their rows once
    out_rows: int  # tile that dequantises
    out_columns: int
    out_merge: int  # such tiles in one task
    tokens: int  # output rows in one trip of the combining loop
    chunk: int  # rows that such a trip adds up
    combine: MatmulTiling
