"""Checkpoint folders in each format, made from a small transformers model."""

import json

import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from pypto_moe.interfaces.layer.checkpoint.source import Checkpoint
from pypto_moe.interfaces.model.comparison import row_error
from pypto_moe.tools.run.layer_check import unquantised, unquantised_routing
from support import families
from support.hf_models import small_model

MLP = "model.layers.1.mlp."
INT8 = {"num_bits": 8, "type": "int", "symmetric": True}
W8A8 = {
    "targets": ["Linear"],
    "weights": INT8 | {"strategy": "channel", "dynamic": False},
    "input_activations": INT8 | {"strategy": "token", "dynamic": True},
    "output_activations": None,
}


def compressed_tensors(**groups):
    return {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": ["lm_head", "re:.*gate$"]}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, change):
    (path,) = folder.glob("*.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path)


def _quantize(tensors, with_offset):
    for name in [name for name in tensors if "experts." in name]:
        weight = tensors[name].float()
        scale = weight.abs().amax(1, keepdim=True) / 127
        tensors[name], tensors[f"{name}_scale"] = (weight / scale).round().to(torch.int8), scale
        if with_offset:
            tensors[f"{name}_offset"] = torch.zeros_like(scale)


def save(folder, family="glm4_moe", form="plain", **options):
    """Returns the last layer's block, in fp32."""
    model = small_model(family).bfloat16()
    model.save_pretrained(folder, **options)
    if form != "plain":
        edit_tensors(folder, lambda tensors: _quantize(tensors, with_offset=form == "modelslim"))
    if form == "compressed-tensors":
        edit_json(folder / "config.json", quantization_config=compressed_tensors(group_0=W8A8))
    if form == "modelslim":
        path = (folder / "model.safetensors").rename(folder / "quant_model_weight_w8a8_dynamic.safetensors")
        kinds = {name: "W8A8_DYNAMIC" if "experts." in name else "FLOAT" for name in load_file(path)}
        (folder / "quant_model_description.json").write_text(json.dumps({"model_quant_type": "W8A8_DYNAMIC"} | kinds))
    return model.float().model.layers[1].mlp


def error_of_source(folder, block, layer=1):
    """Of the fp32 maths on what we read from the folder, against a transformers block. It runs no kernel."""
    source = Checkpoint(folder, layer)
    x, input_ids = families.tokens(hidden=source.config.hidden)
    ours = unquantised(source, x, *unquantised_routing(source, x, input_ids))
    return row_error(ours, families.run_block(block, x, input_ids))


def cached_model(cache, hub_id):
    """The folder in which a Hugging Face cache keeps that model's files."""
    home, commit = cache / f"models--{hub_id.replace('/', '--')}", "1" * 40
    (home / "refs").mkdir(parents=True, exist_ok=True)
    (home / "refs" / "main").write_text(commit)
    (folder := home / "snapshots" / commit).mkdir(parents=True, exist_ok=True)
    return folder


def go_offline(monkeypatch, cache):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
