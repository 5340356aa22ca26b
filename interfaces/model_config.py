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
    swiglu_limit: float | None = None
    swiglu_alpha: float = 1.0
    swiglu_beta: float = 0.0
    shared_intermediate: int | None = None  # of all shared experts together, where they are not as wide as routed ones
    gated_shared: bool = False  # a sigmoid gate weights the shared expert's result
    hash_vocabulary: int = 0  # tokens in the table of a layer that routes by token id
    limits_shared: bool = True  # `swiglu_limit` also holds in the shared expert
    group_score: str | None = None  # where it is not what the ops infer from the bias

    @property
    def shared_width(self) -> int:
        """The intermediate size of the shared expert before any split across ranks, or 0 if there is none."""
        return self.shared_experts and (self.shared_intermediate or self.intermediate * self.shared_experts)

    @property
    def activation(self) -> dict[str, Any]:
        """The keywords that the three ops with an FFN share."""
        return {"swiglu_limit": self.swiglu_limit, "swiglu_alpha": self.swiglu_alpha, "swiglu_beta": self.swiglu_beta}

    @property
    def shared_activation(self) -> dict[str, Any]:
        return self.activation | ({} if self.limits_shared else {"swiglu_limit": None})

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
        } | ({"group_score": self.group_score} if self.group_score else {})
