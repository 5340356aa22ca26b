"""Writes a model's experts in the quantised forms in which models are published."""

import copy
import json
from typing import NamedTuple

import torch
from safetensors.torch import load_file

from support import families
from support.checkpoints import W8A8, compressed_tensors, edit_json, edit_tensors

FP8 = torch.float8_e4m3fn


def _by_block(weight, block, peak, powers_of_two=False):
    """The weight over its scales, the scales as a grid, and the scales in the weight's shape."""
    block = block or (1, weight.shape[1])
    grid = torch.nn.functional.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0] / peak
    grid = grid.log2().ceil().exp2() if powers_of_two else grid
    scales = torch.kron(grid, torch.ones(block))[: weight.shape[0], : weight.shape[1]]
    return weight / scales, grid, scales


# Each of these takes a weight [out, in]. It returns the tensors to store, and the weight that they stand for.


def fp8(block=None, scale_name="weight_scale", scale_type=torch.float32):
    def encode(weight):
        values, grid, scales = _by_block(weight, block, 448, powers_of_two=scale_type != torch.float32)
        grid = grid.log2() + 127 if scale_type == torch.uint8 else grid
        return {"weight": values.to(FP8), scale_name: grid.to(scale_type)}, values.to(FP8).float() * scales

    return encode


def fp4(weight):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    values, grid, _ = _by_block(weight, (1, 32), 6, powers_of_two=True)
    codes = torch.bucketize(values.abs(), torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])) + 8 * (values < 0)
    packed, grid = (codes[:, 0::2] + 16 * codes[:, 1::2]).byte().view(torch.int8), grid.to(torch.float8_e8m0fnu)
    return {"weight": packed, "scale": grid}, Fp8Dequantize(None)._dequantize_one(packed, grid, torch.float32)


def integers(peak, group=None):
    def encode(weight):
        values, grid, scales = _by_block(weight, group and (1, group), peak)
        return {"weight": values.round().to(torch.int8), "weight_scale": grid}, values.round() * scales

    return encode


def packed_int4(group, reordered=False):
    def encode(weight):
        from compressed_tensors.compressors import pack_to_int32

        order = torch.randperm(weight.shape[1]) if reordered else torch.arange(weight.shape[1])
        stored, meant = integers(7, group)(weight[:, order])
        places = order.argsort()
        stored["weight_packed"] = pack_to_int32(stored.pop("weight")[:, places], 4)
        stored["weight_shape"] = torch.tensor(weight.shape)
        return stored | ({"weight_g_idx": (places // group).int()} if reordered else {}), meant[:, places]

    return encode


def modelslim_int4(group=None, packed=True):
    def encode(weight):
        stored, meant = integers(7, group)(weight)
        if group:
            channel = stored["weight_scale"].amax(1, keepdim=True)
            second = stored["weight_scale"] / channel
            stored |= {"weight_scale_second": second, "weight_offset_second": torch.zeros_like(second).long()}
            stored["weight_scale"] = channel
        if packed:
            stored["weight"] = stored["weight"][0::2] & 15 | stored["weight"][1::2] << 4
            stored["scale_bias"] = 8 * meant.sum(1, keepdim=True)
        return stored | {"weight_offset": torch.zeros_like(stored["weight_scale"])}, meant

    return encode


class Form(NamedTuple):
    encode: object
    declared: dict | str  # the quantization_config, or ModelSlim's word for the form
    family: str = "glm4_moe"
    encode_shared: object = None


def _group(inputs=None, **weights):
    return {"targets": ["Linear"], "weights": weights, "input_activations": inputs}


BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
FP8_TOKENS = {"type": "float", "num_bits": 8, "strategy": "token", "dynamic": True}
W4A16 = _group(num_bits=4, strategy="group", group_size=32)
V4_FP8 = fp8((128, 128), "scale", torch.float8_e8m0fnu)
FORMS = {
    "int8": Form(integers(127), compressed_tensors(a=W8A8)),
    "fp8 per channel": Form(fp8(), compressed_tensors(a=_group(FP8_TOKENS, type="float", strategy="channel"))),
    "fp8 in blocks": Form(fp8((128, 128), "weight_scale_inv"), BLOCKS),
    "fp8 in blocks, compressed-tensors": Form(
        fp8((128, 128)), compressed_tensors(a=_group(type="float", strategy="block", block_structure=[128, 128]))
    ),
    "fp8 of DeepSeek-V4": Form(V4_FP8, BLOCKS, "deepseek_v4"),
    "fp4 of DeepSeek-V4": Form(fp4, BLOCKS | {"expert_dtype": "fp4"}, "deepseek_v4", V4_FP8),
    "mxfp8": Form(
        fp8((1, 32), "weight_scale_inv", torch.uint8), {"quant_method": "mxfp8", "weight_block_size": [1, 32]}
    ),
    "int4 in groups": Form(packed_int4(32), compressed_tensors(a=W4A16)),
    "int4 in reordered groups": Form(packed_int4(32, reordered=True), compressed_tensors(a=W4A16)),
    "ModelSlim int8": Form(integers(127), "W8A8_DYNAMIC"),
    "ModelSlim fp8": Form(fp8(), "WFP8AFP8_DYNAMIC"),
    "ModelSlim int4": Form(modelslim_int4(), "W4A8_DYNAMIC"),
    "ModelSlim int4 in groups": Form(modelslim_int4(64), "W4A8_DYNAMIC"),
    "ModelSlim int4, unpacked": Form(modelslim_int4(64, packed=False), "W4A8_DYNAMIC"),
}


def save(folder, form, kept="no part", layer=1):
    """Quantises the experts of one layer but those with `kept` in their names. Returns the block they stand for."""
    model = families.small_model(form.family)
    copy.deepcopy(model).bfloat16().save_pretrained(folder)
    block, quantized = copy.deepcopy(families.moe_block(model, layer)), []

    def quantize(tensors):
        for name in [
            name for name in tensors if f"layers.{layer}." in name and "experts." in name and kept not in name
        ]:
            *_, owner, projection, _ = name.split(".")
            encode = form.encode if owner.isdigit() else form.encode_shared or form.encode
            stored, meant = encode(tensors.pop(name).float())
            tensors |= {name.removesuffix("weight") + part: tensor.contiguous() for part, tensor in stored.items()}
            _weight_in(block, owner, projection).copy_(meant)
            quantized.append(name)

    edit_tensors(folder, quantize)
    if isinstance(form.declared, dict):
        edit_json(folder / "config.json", quantization_config=form.declared)
    else:
        kinds = dict.fromkeys(load_file(folder / "model.safetensors"), "FLOAT")
        (folder / "quant_model_description.json").write_text(
            json.dumps(kinds | dict.fromkeys(quantized, form.declared))
        )
    return block


def _weight_in(block, owner, projection):
    projection = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}.get(projection, projection)
    if not owner.isdigit():
        return block.get_submodule(f"{owner}.{projection}").weight
    if projection == "down_proj":
        return block.experts.down_proj[int(owner)]
    return block.experts.gate_up_proj[int(owner)].chunk(2)[projection == "up_proj"]
