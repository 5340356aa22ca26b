"""The workload of `moe_layer`."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from pypto_moe import reference
from pypto_moe.interfaces.model.comparison import ranking
from pypto_moe.interfaces.runtime.launch import Launch
from pypto_moe.kernels.catalog import MOE_FUSION
from pypto_moe.kernels.chips import Chip
from pypto_moe.kernels.tiling.problem import FIXED_BUCKETS, Problem
from pypto_moe.tools.workloads.accuracy import Accuracy
from pypto_moe.tools.workloads.base import Arguments, Draw, Workload
from pypto_moe.tools.workloads.decode import MoeFusion, hashed_forms
from pypto_moe.tools.workloads.routed import FusedExperts

RENAMED = {"e_score_bias": "e_score_correction_bias"}
RENAMED |= {name: f"shared_{name}" for name in ("w13", "w13_scale", "w2", "w2_scale")}


@dataclass(frozen=True)
class MoeLayer(FusedExperts):
    """As in vLLM, `tp` cuts the routed experts only if `ep` is 1.

    The cost model sees no ids that a kernel computes, so its experts get the routing that `--routing` draws.
    On a chip the gate routes, and `seed` draws other inputs for it.
    """

    op = "moe_layer"
    quants = ("w8a8", "none", "widened")

    @classmethod
    def own_ranges(cls) -> list[tuple[int, bool]]:
        """Any other call launches the kernels of `moe_fusion` and `fused_experts`."""
        return [(count, False) for count in FIXED_BUCKETS]

    @property
    def fusion(self) -> MoeFusion:
        model = replace(self.model, shared_activation=self.model.activation)
        sizes = self.tokens, self.tp, self.dtype, self.gate_dtype
        return MoeFusion(model, *sizes, self.quant, self.transposed, self.index_dtype)

    @property
    def routed(self) -> FusedExperts:
        quant, tp = "w8a8" if self.quant == "widened" else self.quant, self.tp if self.ep == 1 else 1
        return FusedExperts(**vars(replace(self, quant=quant, tp=tp)))

    @property
    def nz_weights(self) -> tuple[str, ...]:  # type: ignore[override]
        return "w13", "w2", "shared_w13", "shared_w2"

    @property
    def stages(self) -> tuple[int, ...]:
        is_one_launch = self.ep == 1 and self.tokens <= FIXED_BUCKETS[-1]
        return self.routed.stages if is_one_launch else (*self.fusion.stages, *self.routed.stages)

    @property
    def note(self) -> str:
        return (
            "The figures leave out the exchange between ranks. "
            "With several launches, modelled ones also leave out the last addition."
        )

    @property
    def why_no_golden_top_k(self) -> str | None:
        return self.fusion.why_no_golden_top_k

    def draw(self, draw: Draw) -> Arguments:
        draw = Draw(draw.generator.initial_seed() + self.seed, draw.values)
        routed = {name: value for name, value in self.routed.draw(draw).items() if not name.startswith("topk_")}
        return routed | {RENAMED.get(name, name): value for name, value in self.fusion.draw(draw).items()}

    def prepare_for_model(self, launch: Launch) -> None:
        if launch.kernel == MOE_FUSION:
            launch.tensors["topk_ids"].copy_(self.expert_ids(Draw(0, values=False)))

    def compare(self, arguments: Arguments, actual: Any, expected: Any) -> Accuracy:
        """Without the tokens for which rounding may fairly choose other experts."""
        clear = torch.ones(self.tokens, dtype=torch.bool)
        if not self.model.hash_vocabulary:
            logits = reference.gate(arguments["hidden_states"], arguments["gate_weight"])
            clear = ranking(logits, arguments["e_score_correction_bias"], self.model.routing)[1]
        return self.routed.compare(arguments, actual.cpu()[clear], expected.cpu()[clear])

    def check_interpreted(self, arguments: Arguments, actual: Any, chip: Chip) -> Accuracy:
        return self.check(arguments, actual)

    def compulsory_bytes(self, arguments: Arguments) -> int:
        """The tokens, the routes and the result count once."""
        parts = sum(part.compulsory_bytes(part.arguments(values=False)) for part in (self.fusion, self.routed))
        repeated = arguments["hidden_states"].nbytes * (1 + bool(self.fusion.intermediate))
        return parts - repeated - self.tokens * self.model.top_k * 16

    def arithmetic_us(self, arguments: Arguments, chip: Chip) -> float:
        return sum(part.arithmetic_us(part.arguments(values=False), chip) for part in (self.fusion, self.routed))

    def for_tuning(self, problem: Problem) -> Workload:
        """Each of several launches is tuned as its own op, which has its own ranges of tokens."""
        if problem.op == self.op:
            return super().for_tuning(problem)
        return (self.fusion if problem.op == MoeFusion.op else self.routed).for_tuning(problem)

    def forms(self) -> list[Workload]:
        return [*super().forms(), *hashed_forms(self)]
