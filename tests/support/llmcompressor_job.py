"""Quantises models with llmcompressor. It is a script, since llmcompressor pins its own transformers.

Usage: python llmcompressor_job.py FOLDER, where FOLDER/jobs.json maps each output's name to its model and recipe.
"""

import json
import sys
from pathlib import Path

import torch
from compressed_tensors.quantization import fake_quantize
from llmcompressor import oneshot
from llmcompressor.modeling.moe.linearize import load_quantizable_moe
from llmcompressor.modifiers.quantization import QuantizationModifier
from transformers import AutoModelForCausalLM


def meant_weights(model):
    """What each Linear of the last layer's experts stands for, by llmcompressor's own arithmetic."""
    weights = {}
    for name, module in model.named_modules():
        if ".layers.1." in name and "expert" in name and isinstance(module, torch.nn.Linear):
            weight = module.weight.detach()
            if scheme := getattr(module, "quantization_scheme", None):
                zero_point = getattr(module, "weight_zero_point", None)
                weight = fake_quantize(weight, module.weight_scale, zero_point, scheme.weights)
            weights[name.split(".", 4)[-1]] = weight.detach().float()
    return weights


def main(folder):
    for name, (source, recipe) in json.loads((folder / "jobs.json").read_text()).items():
        with load_quantizable_moe():
            model = AutoModelForCausalLM.from_pretrained(folder / source, dtype=torch.bfloat16)
        oneshot(model=model, recipe=QuantizationModifier(**recipe))
        torch.save(meant_weights(model), folder / f"{name}.pt")
        model.save_pretrained(folder / name, save_compressed=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
