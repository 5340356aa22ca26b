"""Every MoE block that transformers has, built small from its default config."""

import functools
import importlib
import inspect
import re
from pathlib import Path

import torch
import transformers

HOLDS_EXPERTS = re.compile(r"^class (\w+)\((?:(?!^class ).)*?self\.(?:experts|router|router_gate) = ", re.M | re.S)
SMALL = {
    ("hidden_size", "embed_dim", "d_model"): 64,
    ("intermediate_size", "moe_intermediate_size", "expert_ffn_hidden_size", "ffn_hidden_size", "d_ff"): 32,
    ("shared_expert_intermediate_size", "shared_intermediate_size", "shared_experts_intermediate_size"): 48,
    ("share_expert_dim", "moe_shared_expert_intermediate_size", "moe_hidden_size"): 48,
    ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"): 16,
    ("num_experts_per_tok", "moe_topk", "top_k_experts"): 2,
    ("vocab_size",): 50,
    ("part_features",): 16,
}
# What a default config leaves open, or sets in a way that `SMALL` does not reach.
COMPLETIONS = {
    "Dots1MoE": {"n_shared_experts": 1},
    "Qwen3OmniMoeTalkerTextSparseMoeBlock": {"shared_expert_intermediate_size": 48},
}


@functools.cache
def names():
    """`family.Class` of each module that holds experts or a router, but for whole decoder layers and attention."""
    files = sorted(Path(transformers.__file__).with_name("models").glob("*/modeling_*.py"))
    sources = {file.parent.name: text for file in files if "expert" in (text := file.read_text("utf-8"))}
    found = [f"{family}.{name}" for family, text in sources.items() for name in HOLDS_EXPERTS.findall(text)]
    return [name for name in found if not name.endswith(("DecoderLayer", "TextLayer", "Attention", "MoA"))]


def named(family):
    return next(name for name in names() if name.startswith(f"{family}."))


def _configs(family, block):
    """The family's config classes. Those that are named most like the block come first, and text before the rest."""
    module = importlib.import_module(f"transformers.models.{family}.configuration_{family}")
    classes = [c for c in vars(module).values() if inspect.isclass(c) and c.__module__ == module.__name__]
    classes = [c for c in classes if issubclass(c, transformers.PreTrainedConfig)]
    return sorted(classes, key=lambda c: [(part in c.__name__) != (part in block) for part in ("Vision", "Talker")])


def _shrink(config, changes):
    fields_of = config.to_dict()
    for fields, size in SMALL.items():
        for field in fields:
            if isinstance(fields_of.get(config.attribute_map.get(field, field), ()), int | None):
                setattr(config, field, size)
    for field, value in changes.items():
        setattr(config, field, value)
    if hasattr(config, "ffn_config"):
        _shrink(config.ffn_config, {})
    return config


def build(name, layer_idx=None, **changes):
    """An fp32 block whose weights are bf16 numbers of unit gain. By default it is that of the model's last layer."""
    family, class_name = name.split(".")
    block_class = getattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), class_name)
    failures = []
    for config_class in sorted(_configs(family, class_name), key=lambda c: bool(c.sub_configs)):
        try:
            config = _shrink(config_class(), COMPLETIONS.get(class_name, {}) | changes)
            last = getattr(config, "num_hidden_layers", 1) - 1
            more = {"layer_idx": last if layer_idx is None else layer_idx, "intermediate_size": 32, "ffn_dim": 32}
            wanted = inspect.signature(block_class).parameters
            config._experts_implementation = "eager"
            with torch.device("meta"):
                block = block_class(config, **{key: value for key, value in more.items() if key in wanted})
            return _randomized(block)
        except Exception as error:  # another of the family's configs may be the block's
            failures.append(error)
    raise LookupError(f"no default config builds {name}: {failures}")


def _randomized(block):
    assert sum(tensor.numel() for tensor in block.state_dict().values()) < 1e7
    block = block.to_empty(device="cpu").eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for name, tensor in block.state_dict().items():
        if tensor.is_floating_point():
            gain = 0.1 if name.endswith("bias") or tensor.dim() < 2 else max(tensor.shape[-1], 1) ** -0.5
            tensor.copy_((torch.randn(tensor.shape, generator=generator) * gain).bfloat16())
        else:  # a table of distinct experts for each token id
            tensor.copy_(torch.rand(len(tensor), 16, generator=generator).topk(tensor.shape[1]).indices)
    return block
