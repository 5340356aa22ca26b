"""Small random transformers models of the three families."""

import torch
import transformers

COMMON = {
    "vocab_size": 64,
    "hidden_size": 192,
    "intermediate_size": 64,
    "moe_intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 4,
    "norm_topk_prob": True,
}
SHARED = {"n_routed_experts": 16, "n_shared_experts": 1, "first_k_dense_replace": 1, "routed_scaling_factor": 2.5}
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
FAMILIES = {
    "glm4_moe": {**SHARED, "n_group": 1, "topk_group": 1, "head_dim": 32},
    "deepseek_v3": {**SHARED, **LATENT, "n_group": 4, "topk_group": 2},
    "qwen3_moe": {"num_experts": 16, "head_dim": 32},
}


def small_model(family, **changes):
    """An fp32 model whose MoE weights are bf16 numbers of unit gain. Its last layer is sparse."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **COMMON | FAMILIES[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, tensor in model.state_dict().items():
        if ".mlp." in name:
            tensor.copy_(
                (torch.randn_like(tensor) * (0.1 if tensor.dim() == 1 else tensor.shape[-1] ** -0.5)).bfloat16()
            )
    return model
