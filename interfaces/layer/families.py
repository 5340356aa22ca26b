"""The model families whose checkpoints we read, one row each."""

from dataclasses import dataclass
from typing import Any

Fields = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Names:
    """What a family calls the tensors of a MoE block."""

    block: str = "mlp"
    router: str = "gate.weight"
    bias: str = "gate.e_score_correction_bias"
    experts: str = "experts"
    shared: str = "shared_experts"
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    stacks: tuple[str, str] = ("experts.gate_up_proj", "experts.down_proj")


@dataclass(frozen=True, kw_only=True)
class Family:
    defaults: Fields  # what the family means by a field that its config leaves out
    names: Names = Names()


GLM: Fields = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "norm_topk_prob": True, "n_shared_experts": 1}
DEEPSEEK: Fields = GLM | {"n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5}
QWEN: Fields = {"scoring_func": "softmax", "topk_method": "greedy", "norm_topk_prob": False}

FAMILIES = {
    "glm4_moe": Family(defaults=GLM),
    "glm4_moe_lite": Family(defaults=GLM),
    "glm4v_moe": Family(defaults=GLM),
    "glm4v_moe_text": Family(defaults=GLM),
    "deepseek_v3": Family(defaults=DEEPSEEK),
    "deepseek_v32": Family(defaults=DEEPSEEK),
    "kimi_k2": Family(defaults=DEEPSEEK),
    "qwen3_moe": Family(defaults=QWEN),
    "qwen3_vl_moe": Family(defaults=QWEN | {"norm_topk_prob": True}),
    "qwen3_vl_moe_text": Family(defaults=QWEN | {"norm_topk_prob": True}),
}
