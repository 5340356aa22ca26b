"""The model families whose checkpoints we read, one row each. A row says what transformers and vLLM make of them."""

from dataclasses import dataclass, field, replace
from typing import Any

from pypto_moe.kernels.specs import ACTIVATION_NUMBERS

Fields = dict[str, Any]

# What a model does unless its row says otherwise.
PLAIN: Fields = {
    "hidden_act": "silu",
    "scoring_func": "softmax",
    "topk_method": "greedy",
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
    "n_shared_experts": 0,
    "shared_expert_intermediate_size": None,
    **ACTIVATION_NUMBERS,
    "num_hash_layers": 0,
}


@dataclass(frozen=True)
class Family:
    sizes: tuple[int | None, ...]  # the default H, E, K and I
    defaults: Fields = field(default_factory=dict)  # the other fields that the model reads, and their defaults
    fixed: Fields = field(default_factory=dict)  # what the model does without reading a field
    names: dict[str, str] = field(default_factory=dict)  # parts of its tensors' names -> GLM-4.5's
    width: str = "moe_intermediate_size"  # the field that holds I
    gated_shared: bool = False
    shared_numbers: Fields = field(default_factory=dict)  # where the shared expert's activation differs
    vllm_reads: tuple[str, ...] = ()  # fields that count in vLLM, though the transformers model ignores them


SIGMOID: Fields = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
ONE_SHARED: Fields = {"n_shared_experts": 1}
NUMBERED = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
BIAS = "gate.e_score_correction_bias"
MINIMAX = NUMBERED | {"e_score_correction_bias": BIAS}
QWEN = {"shared_expert": "shared_experts"}
SHARED_WIDTH = "shared_expert_intermediate_size"
ROUTER = ("scoring_func", "topk_method", "norm_topk_prob")


def _like_glm(sizes: tuple[int, ...], factor: float, defaults: Fields | None = None, **others: Any) -> Family:
    usual = ONE_SHARED | {"n_group": 1, "topk_group": 1, "norm_topk_prob": True, "routed_scaling_factor": factor}
    return Family(sizes, usual | (defaults or {}), SIGMOID, **others)


def _like_qwen(sizes: tuple[int, ...], shared_width: int = 0, **defaults: Any) -> Family:
    """Without a `shared_width`, only vLLM gives the model a shared expert, if its config asks for one."""
    row = Family(sizes, defaults, names=QWEN, gated_shared=True, vllm_reads=("norm_topk_prob", SHARED_WIDTH))
    return replace(row, defaults=defaults | {SHARED_WIDTH: shared_width}, fixed=ONE_SHARED) if shared_width else row


DEEPSEEK_V3 = _like_glm((7168, 256, 8, 2048), 2.5, {"n_group": 8, "topk_group": 4}, vllm_reads=ROUTER)

FAMILIES = {
    "deepseek_v2": Family(
        (4096, 64, None, 1407),
        {
            "topk_method": "greedy",
            "n_group": None,
            "topk_group": None,
            "routed_scaling_factor": 1.0,
            "n_shared_experts": 2,
        },
        {"norm_topk_prob": False},
        vllm_reads=ROUTER,
    ),
    "deepseek_v3": DEEPSEEK_V3,
    "deepseek_v32": DEEPSEEK_V3,
    "deepseek_v4": Family(
        (4096, 256, 6, 2048),
        {
            "scoring_func": "sqrtsoftplus",
            "routed_scaling_factor": 1.5,
            "swiglu_limit": 10.0,
            "num_hash_layers": 3,
            "vocab_size": 129280,
        },
        ONE_SHARED | {"topk_method": "noaux_tc"},
        NUMBERED | {"gate.bias": BIAS, "scale": "weight_scale_inv"},
        vllm_reads=(*ROUTER, "n_shared_experts"),
    ),
    "glm4_moe": _like_glm((4096, 128, 8, 1408), 1.0),
    "glm4_moe_lite": _like_glm((2048, 64, 4, 1536), 1.8),
    "glm4v_moe": _like_glm((4096, 128, 8, 1408), 1.0),
    "glm5_next": _like_glm((4096, 288, 8, 2048), 2.5, {"swiglu_limit": 10.0}, vllm_reads=ROUTER),
    "glm_moe_dsa": _like_glm((6144, 256, 8, 2048), 2.5, vllm_reads=ROUTER),
    "granitemoe": Family(
        (4096, 8, 2, 11008),
        names={
            "router.layer": "gate",
            "router": "gate",
            "input_linear.weight": "experts.gate_up_proj",
            "output_linear.weight": "experts.down_proj",
        },
        width="intermediate_size",
    ),
    "hy_v3": Family(
        (4096, 192, 8, 1536),
        ONE_SHARED | {"routed_scaling_factor": 2.826},
        SIGMOID,
        {"router.gate": "gate", "expert_bias": BIAS, "e_score_correction_bias": BIAS, "shared_mlp": "shared_experts"},
        vllm_reads=("norm_topk_prob",),
    ),
    "hy_v4": _like_glm(
        (2816, 256, 8, 768),
        2.827,
        {"swiglu_limit": 10.0},
        names={"linear_gate": "gate_proj"},
        shared_numbers={"swiglu_limit": None},
    ),
    "kimi_k2": DEEPSEEK_V3,
    "kimi_linear": _like_glm((2304, 256, 8, 1024), 2.446, names=NUMBERED, vllm_reads=("scoring_func",)),
    "minimax_m2": Family(
        (3072, 256, 8, 1536),
        {},
        SIGMOID,
        MINIMAX,
        width="intermediate_size",
        vllm_reads=("scoring_func", "topk_method"),
    ),
    "minimax_m3_vl": Family(
        (6144, 128, 4, 3072),
        {
            "routed_scaling_factor": 2.0,
            "shared_expert_intermediate_size": 3072,
            "swiglu_limit": 7.0,
            "swiglu_alpha": 1.702,
        },
        SIGMOID | ONE_SHARED | {"swiglu_beta": 1.0},
        MINIMAX,
        width="intermediate_size",
    ),
    "mixtral": Family((4096, 8, 2, 14336), names=NUMBERED, width="intermediate_size"),
    "olmoe": Family((2048, 64, 8, 2048), {"norm_topk_prob": False}, width="intermediate_size"),
    "qwen2_moe": _like_qwen((2048, 60, 4, 1408), 5632, norm_topk_prob=False),
    "qwen3_5_moe": _like_qwen((2048, 256, 8, 512), 512),
    "qwen3_moe": _like_qwen((2048, 128, 8, 768), norm_topk_prob=False),
    "qwen3_next": _like_qwen((2048, 512, 10, 512), 512, norm_topk_prob=True),
    "qwen3_vl_moe": _like_qwen((2048, 60, 4, 1408)),
    "qwen4_moe": _like_qwen((2048, 512, 10, 512), 512, norm_topk_prob=True),
}
