"""Small checkpoints in ModelSlim's format, each with the transformers block that holds the same numbers."""

import functools
import json
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file

from harness import RELEASE, release, scratch
from pypto_moe import quantize_mx, quantize_per_channel
from support import hf_models

hf_models.FAMILIES.setdefault("minimax_m2", {"num_local_experts": 16, "head_dim": 32})
hf_models.FAMILIES.setdefault("qwen2_moe", {"num_experts": 16, "shared_expert_intermediate_size": 128})

DEEPSEEK = {"architectures": ["DeepseekV3ForCausalLM"], "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
ONE_GROUP = {"n_group": 1, "topk_group": 1}
V4 = DEEPSEEK | {"guest_block": f"{release.DEEPSEEK_V4}:DeepseekV4MoE", "scoring_func": "sqrtsoftplus"}
V4 |= {"swiglu_limit": 1.0, "num_hash_layers": 0}  # a limit that tokens of unit size reach


class Family(NamedTuple):
    source: str  # the transformers model that gives the weights
    sizes: dict  # changes to its config
    published: dict  # what only vLLM reads in the config
    is_same_maths: bool = True
    since: str = "0.23"  # the first release of ours that has it
    names: tuple = ()  # of tensors, as pairs of an old and a new part


def guest(block, since, names=(), **published):
    """A block that takes DeepSeek-V3's weights, and computes something else with them."""
    return Family("deepseek_v3", ONE_GROUP, DEEPSEEK | {"guest_block": block} | published, False, since, names)


def qwen(block, since):
    published = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "guest_block": block}
    # Only with a dense layer does the host model know of gate_up_proj.
    return Family("qwen2_moe", {"mlp_only_layers": [0]}, published, since=since)


LATENT = 96  # the width that Kimi-K3's routed experts see
FORMATS = dict.fromkeys(("qwen3_5", "qwen4"), ("W8A8_DYNAMIC", "FLOAT"))  # where a family is not all W8A8
FAMILIES = {
    "glm4_moe": Family("glm4_moe", {}, {}),
    "glm5": Family("deepseek_v3", ONE_GROUP, DEEPSEEK | {"moe_router_dtype": "float32"}),  # DeepSeek's block
    "deepseek_v3": Family("deepseek_v3", {}, DEEPSEEK),
    "deepseek_v4": Family("deepseek_v3", ONE_GROUP, V4, is_same_maths=False),
    "deepseek_v4_hashed": Family("deepseek_v3", ONE_GROUP, V4 | {"num_hash_layers": 2}, is_same_maths=False),
    "kimi_k2": Family("deepseek_v3", ONE_GROUP | {"n_routed_experts": 24, "routed_scaling_factor": 2.827}, DEEPSEEK),
    "qwen3_moe": Family("qwen3_moe", {}, {}),
    "qwen3_5": qwen("vllm.model_executor.models.qwen3_next:Qwen3NextSparseMoeBlock", "0.23"),
    "minimax_m2": Family(
        "minimax_m2",
        {"intermediate_size": 128},
        {"use_routing_bias": True, "rotary_dim": 16, "scoring_func": "sigmoid"},
        names=((".mlp.", ".block_sparse_moe."), ("gate_proj", "w1"), ("down_proj", "w2"), ("up_proj", "w3")),
    ),
    "qwen4": qwen("vllm.models.qwen4_exp.nvidia.model:Qwen4ExpSparseMoeBlock", "0.30"),
    "deepseek_v41": guest(
        "vllm_ascend.models.deepseek_v41.model:DeepseekV41MoE",
        "0.30",
        scoring_func="sqrtsoftplus",
        swiglu_limit=1.0,
        num_hash_layers=0,
        vision_n_layers=1,  # so every layer has a second bias, for image tokens
        image_sentinel_base_id=2,  # a batch's ids count from 0, so it has both text and image tokens
    ),
    "glm5_flash": guest(
        "vllm_ascend.models.glm5next.model:Glm5NextMoE",
        "0.30",
        swiglu_limit=1.0,
        num_experts_per_token=4,
        moe_renormalize=True,
    ),
    "minimax_m3": guest(
        "vllm_ascend.models.minimax_m3.minimax_m3:MiniMaxM3MoE",
        "0.30",
        [("gate.e_score", "e_score")],
        num_local_experts=16,
        use_routing_bias=True,
        guest_act="swigluoai",
        swiglu_alpha=1.702,
        swiglu_limit=1.0,
    )._replace(sizes=ONE_GROUP | {"intermediate_size": 128}),
    "hy4": guest(
        "vllm.models.hy_v4.nvidia.moe:HYV4MoEFused",
        "0.30",
        [("gate.e_score_correction_bias", "expert_bias")],
        num_experts=16,
        expert_hidden_dim=128,
        num_shared_experts=1,
        route_norm=True,
        router_scaling_factor=2.5,
    ),
    "kimi_k3": guest(
        f"vllm_ascend.models.kimi_k3{'' if RELEASE < '0.35' else '.kimi_k3'}:AscendKimiMoE",
        "0.30",
        [("routed_expert_up_proj", "lift")],
        num_experts=16,
        num_experts_per_token=4,
        num_shared_experts=1,
        routed_expert_hidden_size=LATENT,
        latent_moe_use_norm=False,
        guest_act="situ",
        activation_situ_beta=4.0,
        activation_situ_linear_beta=25.0,
        moe_renormalize=True,
        use_grouped_topk=True,
        num_expert_group=1,
        moe_router_activation_func="sigmoid",
    ),
}
FAMILIES = {name: family for name, family in FAMILIES.items() if family.since <= RELEASE}


class Checkpoint(NamedTuple):
    path: str
    block: torch.nn.Module  # the last layer's


def _weights(model):
    """Views of all but the attention's weights, named as in a checkpoint, where each expert has three matrices."""
    for name, tensor in model.state_dict().items():
        prefix, _, kind = name.rpartition(".")
        if prefix.endswith(".experts"):
            parts = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
            for expert, matrix in enumerate(tensor):
                for part, view in zip(parts, matrix.chunk(len(parts)), strict=True):
                    yield f"{prefix}.{expert}.{part}.weight", view
        elif ".self_attn." not in name:
            yield name, tensor


def _latent(weights):
    """The routed experts work on a projection."""
    for name, weight in weights:
        if name.endswith("mlp.gate.weight"):
            down = torch.randn(LATENT, weight.shape[1], generator=torch.Generator().manual_seed(0))
            yield name.replace("gate.", "routed_expert_down_proj."), down / 8
            yield name.replace("gate.", "routed_expert_up_proj."), down.T.contiguous() / 8
        yield name, weight.narrow(int("down_proj" not in name), 0, LATENT) if ".experts." in name else weight


def _mxfp8(name, weight):
    values, scale = quantize_mx(weight.T)
    return {name: values.T.contiguous(), f"{name}_scale": scale.transpose(0, 1).flatten(1).contiguous()}


def _w8a8(name, weight):
    """The checkpoint's tensors for a weight, which is rounded in place."""
    integers, scale = quantize_per_channel(weight.T)
    integers, scale = integers.T.contiguous(), scale.bfloat16().float()[:, None]
    weight.copy_(integers * scale)
    return {name: integers, f"{name}_scale": scale, f"{name}_offset": torch.zeros_like(scale)}


def _w4a8(name, weight):
    """Two output channels share a byte. The bias undoes the 8 that the op takes from x, in parts for the ranks."""
    scale = weight.abs().amax(1, keepdim=True) / 7
    integers = (weight / scale).round().to(torch.int8)
    weight.copy_(integers * scale)
    return {
        name: (integers[::2] & 15) | (integers[1::2] << 4),
        f"{name}_scale": scale,
        f"{name}_offset": torch.zeros_like(scale),
        name.replace("weight", "scale_bias"): 8 * weight.unflatten(1, (16 if "down" in name else 1, -1)).sum(2),
    }


def _renamed(family, entries):
    for old, new in FAMILIES[family].names:
        entries = {name.replace(old, new): value for name, value in entries.items()}
    if family == "deepseek_v4_hashed":
        entries = {name: value for name, value in entries.items() if "e_score" not in name}
    return entries


@functools.cache
def checkpoint(family, experts="W8A8_DYNAMIC", shared="W8A8_DYNAMIC", **changes):
    """`experts` and `shared` are ModelSlim's names for the formats. If both are FLOAT, it is a plain bf16 model."""
    source, sizes, published, *_ = FAMILIES[family]
    model = hf_models.small_model(source, **sizes | changes)
    tensors, description = {}, {}
    for name, weight in (_latent if family == "kimi_k3" else iter)(_weights(model)):
        is_shared = ".shared_expert." in name or ".shared_experts." in name
        description[name] = kind = experts if ".experts." in name else shared if is_shared else "FLOAT"
        tensors |= (
            {"W8A8_DYNAMIC": _w8a8, "W4A8_DYNAMIC": _w4a8, "W8A8_MXFP8": _mxfp8}[kind](name, weight)
            if kind != "FLOAT"
            else {name: weight.clone()}
        )
    if family == "deepseek_v4_hashed":
        tensors["model.layers.1.mlp.gate.tid2eid"] = torch.rand(64, 16).topk(4).indices.int()
    if family == "deepseek_v41":
        tensors["model.layers.1.mlp.gate.bias_vl"] = torch.arange(16.0)

    folder = Path(tempfile.mkdtemp(dir=scratch.name))
    config = model.config.to_diff_dict() | {"architectures": [type(model).__name__]} | published
    (folder / "config.json").write_text(json.dumps(config))
    save_file(_renamed(family, tensors), folder / "model.safetensors")
    if (experts, shared) != ("FLOAT", "FLOAT"):
        projections = {name: "FLOAT" for name in description if "routed_expert_" in name}  # by their modules' names
        description = (
            _renamed(family, description)
            | projections
            | {"version": "1.0.0", "group_size": 32 if "MX" in shared else 0}
        )
        (folder / "quant_model_description.json").write_text(json.dumps(description))
    return Checkpoint(str(folder), model.model.layers[-1].mlp)


def clear_tokens(block, count, dtype=torch.bfloat16):
    """Hidden states whose experts stay the same under far more noise than rounding the logits to bf16 adds."""
    generator = torch.Generator().manual_seed(count)
    x = torch.randn(8 * count + 16, block.gate.weight.shape[1], generator=generator).to(dtype)
    noise = 0.02 * torch.randn(16, *x.shape, generator=generator)
    results = block(x.float() + noise)
    steady = ((results - results[0]).norm(dim=-1) < 0.1 * results[0].norm(dim=-1)).all(0)
    assert steady.sum() >= count
    return x[steady][:count]
