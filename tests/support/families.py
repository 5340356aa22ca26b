"""A small random transformers model of each family whose checkpoints we read."""

import functools

import torch
import transformers

from pypto_moe.interfaces.layer.checkpoint.families import FAMILIES

# transformers has no class for kimi_k2, which is the language model of kimi_k25.
MODELS = [family.replace("kimi_k2", "kimi_k25") for family in FAMILIES]
HIDDEN, WIDTH, EXPERTS, VOCABULARY = 192, 128, 8, 64
# Each family gets those of these fields that its config class has.
TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "first_k_dense_replace": 1,
    "mlp_layer_types": ["dense", "sparse"],
    "ngram_vocab_size_base": 128,
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0),
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size", "dense_intermediate_size"], WIDTH),
    **dict.fromkeys(["shared_expert_intermediate_size", "shared_intermediate_size"], 2 * WIDTH),
    **dict.fromkeys(["n_routed_experts", "num_experts", "num_local_experts"], EXPERTS),
    **dict.fromkeys(["num_experts_per_tok", "num_experts_per_token"], 3),
    **dict.fromkeys(["q_lora_rank", "kv_lora_rank", "o_lora_rank"], 32),
    **dict.fromkeys(["index_n_heads", "o_groups", "linear_num_heads"], 2),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
}
VISION = {
    **dict.fromkeys(["depth", "num_hidden_layers"], 1),
    **dict.fromkeys(["num_heads", "num_attention_heads"], 2),
    **dict.fromkeys(["hidden_size", "intermediate_size", "out_hidden_size", "projection_intermediate_size"], 48),
    "deepstack_visual_indexes": [],
}
WHOLE = dict.fromkeys(["projector_hidden_size", "projection_hidden_size"], 48)
GROUPS = {"n_group": 4, "topk_group": 2}
CHANGES = {
    "deepseek_v2": GROUPS | {"topk_method": "group_limited_greedy", "routed_scaling_factor": 16.0},
    "deepseek_v3": GROUPS,
    "deepseek_v32": GROUPS,
    "deepseek_v4": {"mlp_layer_types": ["hash_moe", "moe"]},
    "kimi_k25": GROUPS,
}


def _shrunk(config, sizes):
    return {name: value for name, value in sizes.items() if name in config.to_dict()}


def small_config(family, **changes):
    usual = transformers.AutoConfig.for_model(family)
    text = _shrunk(usual.get_text_config(), TEXT) | CHANGES.get(family, {}) | changes
    if not hasattr(usual, "vision_config"):
        return type(usual)(**text)
    return type(usual)(text_config=text, vision_config=_shrunk(usual.vision_config, VISION), **_shrunk(usual, WHOLE))


def moe_block(model, layer=1):
    owner = model.get_decoder().layers[layer]
    return owner.block_sparse_moe if hasattr(owner, "block_sparse_moe") else owner.mlp


def new_model(family, **changes):
    """An fp32 model whose MoE weights are bf16 numbers of unit gain. Layer 1 is sparse."""
    torch.manual_seed(0)
    config = small_config(family, **changes)
    kind = "AutoModelForImageTextToText" if hasattr(config, "vision_config") else "AutoModelForCausalLM"
    model = getattr(transformers, kind).from_config(config, experts_implementation="eager").eval().requires_grad_(False)
    for layer in (0, 1):
        for tensor in moe_block(model, layer).state_dict().values():
            if not tensor.is_floating_point():
                tensor.copy_(torch.rand(VOCABULARY, EXPERTS).topk(tensor.shape[1]).indices)
            else:
                tensor.copy_(
                    torch.randn_like(tensor).mul(0.1 if tensor.dim() == 1 else tensor.shape[-1] ** -0.5).bfloat16()
                )
    return model


small_model = functools.cache(new_model)


def tokens(count=12, hidden=HIDDEN):
    """bf16 numbers in fp32, and token ids. The last rows are large enough to reach any SwiGLU limit."""
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(count, hidden, generator=generator) * torch.linspace(1, 8, count)[:, None]
    return x.bfloat16().float(), torch.randint(VOCABULARY, (count,), generator=generator)


def run_block(block, x, input_ids):
    return block(x[None], *([input_ids[None]] if getattr(block, "is_hash", False) else []))[0]
