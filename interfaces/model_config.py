"""The sizes and routing options of a model's MoE layers."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class MoEConfig:
    hidden: int
    experts: int
    top_k: int
    intermediate: int  # of one expert, before any split across ranks
    shared_experts: int = 1
    groups: int = 1
    kept_groups: int = 1
    scoring: str = "sigmoid"
    has_bias: bool = True
    renormalize: bool = True
    factor: float = 1.0

    @property
    def routing(self) -> dict[str, Any]:
        """The keywords that `select_experts` and `moe_fusion` share."""
        return {
            "top_k": self.top_k,
            "renormalize": self.renormalize,
            "topk_group": self.kept_groups,
            "num_expert_group": self.groups,
            "scoring_func": self.scoring,
            "routed_scaling_factor": self.factor,
        }
