"""Small W8A8 checkpoints in ModelSlim's format, each with the transformers block that holds the same numbers."""

import functools
import json
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file

from harness import scratch
from pypto_moe import quantize_per_channel
from support.hf_models import small_model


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


@functools.cache
def checkpoint(family, quantized=(".experts.", ".shared_experts."), **changes):
    """The weights whose names contain one of `quantized` are int8."""
    model = small_model(family, **changes)
    tensors, description = {}, {}
    for name, weight in _weights(model):
        tensors[name], description[name] = weight.clone(), "FLOAT"
        if any(part in name for part in quantized):
            integers, scale = quantize_per_channel(weight.T)
            integers, scale = integers.T.contiguous(), scale.bfloat16().float()[:, None]
            weight.copy_(integers * scale)
            tensors |= {name: integers, f"{name}_scale": scale, f"{name}_offset": torch.zeros_like(scale)}
            description[name] = "W8A8_DYNAMIC"

    folder = Path(tempfile.mkdtemp(dir=scratch.name))
    model.config.architectures = [type(model).__name__]
    if family == "deepseek_v3":  # the published config has these, and transformers implies them
        model.config.update({"topk_method": "noaux_tc", "scoring_func": "sigmoid"})
    model.config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    (folder / "quant_model_description.json").write_text(json.dumps(description))
    return Checkpoint(str(folder), model.model.layers[-1].mlp)


def clear_tokens(block, count, dtype=torch.bfloat16):
    """Hidden states whose experts stay the same under far more noise than rounding the logits to bf16 adds."""
    generator = torch.Generator().manual_seed(count)
    x = torch.randn(8 * count, block.gate.weight.shape[1], generator=generator).to(dtype)
    noise = 0.02 * torch.randn(16, *x.shape, generator=generator)
    results = block(x.float() + noise)
    steady = ((results - results[0]).norm(dim=-1) < 0.1 * results[0].norm(dim=-1)).all(0)
    assert steady.sum() >= count
    return x[steady][:count]
