"""How each kernel cuts its work into tasks. Each distinct value is one compiled variant."""

from dataclasses import dataclass, replace

from pypto_moe.kernels.sizes import ALIGNMENT, ceil_div, fits_l1, round_up


@dataclass(frozen=True)
class MatmulTiling:
    """One cube task computes an m x n tile over 1 / `splits` of the inner axis, loading `k` of it at a time."""

    m: int
    n: int
    k: int
    splits: int = 1
    x_steps: int = 1  # one load of the left operand serves so many of the right, since each load has a fixed cost

    def loading_x_once(self, inner: int, item_bytes: int) -> "MatmulTiling":
        """The same tiles with a single load of the left operand, if there is room for that."""
        steps, rest = divmod(round_up(ceil_div(inner, self.splits), ALIGNMENT), self.k)
        fits = steps and not rest and fits_l1(self.m, steps * self.k, self.n, self.k, item_bytes)
        return replace(self, x_steps=steps) if fits else self


@dataclass(frozen=True)
class GateTiling:
    block: int  # tokens in one loop trip
    cast_rows: int  # rows of a task that widens hidden states to fp32
    gate: MatmulTiling
    logit_rows: int  # rows of a task that adds up the splits


@dataclass(frozen=True)
class StripTiling(GateTiling):
    """Of `moe_fusion` without a shared expert."""

    strips: int = 1  # above 1, an inner loop computes the logits of an equal share of the experts in each trip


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
    vector_merge: int  # vector tiles in one task: the scheduler's cost is per task
    cube_merge: int  # cube tiles in one task


@dataclass(frozen=True)
class FusionTiling(FfnTiling):
    gate: MatmulTiling
    logit_rows: int  # rows of a task that adds up the gate's splits and routes

    @property
    def cast_rows(self) -> int:
        """The task that quantises hidden states widens them for the gate too."""
        return self.quant_rows


@dataclass(frozen=True)
class PlacesTiling(FfnTiling):
    """Of the routed experts on a fixed schedule. `out_columns` are those of a task that adds up a token's slots."""

    trips: int
    group: int  # places for an expert in each loop trip

    @property
    def places(self) -> int:
        return self.trips * self.group


@dataclass(frozen=True)
class GroupedTiling:
    block: int  # rows of one group in one loop trip
    product: MatmulTiling
    cube_merge: int  # cube tiles in one task, which then load their rows once
    out_rows: int  # tile that dequantises
    out_columns: int
    out_merge: int  # such tiles in one task
    tokens: int  # output rows in one trip of the combining loop
