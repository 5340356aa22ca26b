"""The names that `--op`, `--model`, `--quant` and `--routing` take. Imports no torch, so that `--help` is quick."""

from typing import NamedTuple

from pypto_moe.kernels import specs
from pypto_moe.kernels.tiling.space import BUILDERS

OP_NAMES = (*BUILDERS, "logits_and_shared")

# Each as a config.json. What it leaves out is the default in its family's row of `FAMILIES`.
PRESET_CONFIGS: dict[str, dict[str, object]] = {
    "glm-4.5": {
        "model_type": "glm4_moe",
        "hidden_size": 5120,
        "n_routed_experts": 160,
        "moe_intermediate_size": 1536,
        "routed_scaling_factor": 2.5,
    },
    "glm-4.5-air": {"model_type": "glm4_moe"},
    "deepseek-v3": {"model_type": "deepseek_v3"},
    "qwen3-30b-a3b": {"model_type": "qwen3_moe", "norm_topk_prob": True},
    "glm-5": {"model_type": "glm_moe_dsa"},
    "deepseek-v4-flash": {"model_type": "deepseek_v4"},
    "deepseek-v4.1-flash": {  # V4's layer at other sizes, with no layer that routes by token id
        "model_type": "deepseek_v4",
        "hidden_size": 5120,
        "n_routed_experts": 384,
        "moe_intermediate_size": 2304,
        "num_hash_layers": 0,
    },
    "qwen3.5-35b-a3b": {"model_type": "qwen3_5_moe"},
    "minimax-m2": {"model_type": "minimax_m2"},
    "kimi-k3": {  # its gate and shared expert. Its routed experts work on a projection, which no preset describes
        "hidden_size": 7168,
        "n_routed_experts": 896,
        "num_experts_per_tok": 16,
        "moe_intermediate_size": 3072,
        "n_shared_experts": 2,
        "hidden_act": "situ",
        "situ_beta": 4.0,
        "situ_linear_beta": 25.0,
    },
}
# The families whose gate vLLM-Ascend 0.35 holds in fp32. Any other gate is one bf16 matmul, which is much faster.
FP32_GATES = (
    *("glm4_moe", "glm4_moe_lite", "glm4v_moe", "hy_v3", "hy_v4", "minimax_m2", "minimax_m3_vl"),
    *("ernie4_5_moe", "nemotron_h", "step3p5", "step5", "step5_vl"),
)
TP_SIZES = (1, 2, 4, 8, 16)
ROUTINGS = ("even", "random", "skewed")


class Scheme(NamedTuple):
    format: specs.Format
    smooth: bool = False


SCHEMES = {
    "w8a8": Scheme(specs.W8A8),
    "w8a8-smooth": Scheme(specs.W8A8, smooth=True),
    "w8a16": Scheme(specs.W8A16),
    "fp8": Scheme(specs.FP8),
    "fp8-smooth": Scheme(specs.FP8, smooth=True),
    "fp8-a16": Scheme(specs.FP8_A16),
    "none": Scheme(specs.UNQUANTIZED),
}

# The default for the grouped matmul. 72 tokens make m=576.
GROUPED_MATMUL = "k=2048,n=7168,e=8"
