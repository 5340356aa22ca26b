"""Loading a layer from a folder. Equal buffers mean equal results, so few of these tests run a kernel."""

import json

import pytest
import torch

from pypto_moe import MoELayer
from pypto_moe.tools.workloads.accuracy import row_error
from support import checkpoints
from support.checkpoints import MLP, W8A8, compressed_tensors, edit_json, edit_tensors
from support.hf_models import FAMILIES

DOWN = f"{MLP}experts.3.down_proj."


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "我的 模型 [v1]"


def assert_same_layer(folder, block, quant="w8a8"):
    loaded, expected = MoELayer.from_checkpoint(str(folder), 1, quant), MoELayer.from_transformers(block, quant)
    assert loaded.config == expected.config
    torch.testing.assert_close(loaded.state_dict(), expected.state_dict(), rtol=0, atol=0, check_dtype=False)


@pytest.mark.parametrize("quant", ["w8a8", None])
@pytest.mark.parametrize("options", [{}, {"max_shard_size": "300KB"}, {"save_original_format": False}], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_16_bit_folders(folder, family, options, quant):
    assert_same_layer(folder, checkpoints.save(folder, family, **options), quant)


@pytest.mark.parametrize("form", ["modelslim", "compressed-tensors"])
def test_w8a8_folders(device, folder, form):
    block, x = checkpoints.save(folder, form=form), torch.randn(1, 2, 192).bfloat16()
    assert_same_layer(folder, block)
    widened = MoELayer.from_checkpoint(folder, 1, None, device=device)
    assert row_error(widened(x.to(device)), block(x.float())) < 0.03


def test_a_multimodal_folder(folder):
    block = checkpoints.save(folder, "qwen3_moe", save_original_format=False)

    def nest(tensors):
        for name in list(tensors):
            tensor = tensors.pop(name)
            tensors[name.replace("model.", "model.language_model.")] = (
                tensor.mT.contiguous() if tensor.dim() == 3 else tensor
            )
        tensors["model.visual.layers.1.mlp.fc.weight"] = torch.ones(2)

    edit_tensors(folder, nest)
    config = folder / "config.json"
    config.write_text(json.dumps({"model_type": "qwen3_vl_moe", "text_config": json.loads(config.read_text())}))
    assert_same_layer(folder, block)


def test_only_the_layers_own_shards_are_opened(folder):
    block = checkpoints.save(folder, max_shard_size="100KB")
    homes = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    unneeded = set(homes.values()) - {shard for name, shard in homes.items() if name.startswith(MLP)}
    assert unneeded
    for shard in unneeded:
        (folder / shard).unlink()
    assert_same_layer(folder, block)

    shard = folder / homes[f"{DOWN}weight"]
    shard.write_bytes(shard.read_bytes()[:-10])
    with pytest.raises(ValueError, match=f"{shard.name} is truncated"):
        MoELayer.from_checkpoint(folder, 1)
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=f"{shard.name} is missing"):
        MoELayer.from_checkpoint(folder, 1)
    edit_json(folder / "model.safetensors.index.json", weight_map=homes | {"x": "../other.safetensors"})
    with pytest.raises(ValueError, match="inside its folder"):
        MoELayer.from_checkpoint(folder, 1)


@pytest.mark.parametrize(
    ("layer", "message"), [(0, "layer 0 is dense"), (2, "layer 2 does not exist"), (-1, "layer must")]
)
def test_other_layers(folder, layer, message):
    checkpoints.save(folder)
    with pytest.raises(ValueError, match=message):
        MoELayer.from_checkpoint(folder, layer)


def test_never_unpickles(folder):
    checkpoints.save(folder)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="never loaded"):
        MoELayer.from_checkpoint(folder, 1)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (f"{MLP}shared_expert_gate.weight", torch.ones(1, 192), "a gated shared expert"),
        (f"{DOWN}bias", torch.ones(192), "has experts.3.down_proj.bias"),
        (f"{MLP}experts.16.up_proj.weight", torch.ones(1), "has experts.16.up_proj.weight"),
        (f"{MLP}gate.e_score_correction_bias", None, "lacks gate.e_score_correction_bias"),
        (f"{DOWN}weight_scale", None, "must have a weight_scale"),
        (f"{DOWN}weight_scale", torch.ones(192, 2), r"must have shape \[192, 1\]"),
        (f"{DOWN}weight_scale", torch.full((192, 1), torch.nan), "must be finite"),
        (f"{DOWN}weight_offset", torch.ones(192, 1), "asymmetric"),
        (f"{DOWN}weight", torch.ones(192, 64, dtype=torch.int8), r"must have shape \[192, 128\]"),
        (f"{DOWN}weight", torch.ones(192, 128).to(torch.float8_e4m3fn), "got torch.float8_e4m3fn"),
    ],
)
def test_no_tensor_is_ignored_or_misread(folder, name, tensor, message):
    checkpoints.save(folder, form="modelslim")
    edit_tensors(folder, lambda tensors: tensors.pop(name) if tensor is None else tensors.update({name: tensor}))
    with pytest.raises(ValueError, match=message):
        MoELayer.from_checkpoint(folder, 1)


@pytest.mark.parametrize(
    ("quantization", "message"),
    [
        ({"quant_method": "awq"}, "quant_method is awq"),
        ({"model_quant_type": "W4A8"}, "is not described"),
        (compressed_tensors(a=W8A8 | {"weights": {"num_bits": 4}}), "weights.num_bits = 4"),
        (compressed_tensors(a=W8A8 | {"weights": {"type": "float"}}), "weights.type = float"),
        (compressed_tensors(a=W8A8 | {"input_activations": None}), "has no input_activations"),
        (compressed_tensors(a=W8A8 | {"input_activations": {"dynamic": False}}), "dynamic = False"),
        (compressed_tensors(a=W8A8) | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (compressed_tensors(a=[]), "malformed"),
    ],
)
def test_another_quantisation(folder, quantization, message):
    checkpoints.save(folder, form="compressed-tensors")
    edit_json(folder / "config.json", quantization_config=quantization)
    with pytest.raises(ValueError, match=message):
        MoELayer.from_checkpoint(folder, 1)


def test_static_modelslim_scales(folder):
    checkpoints.save(folder, form="modelslim")
    edit_json(folder / "quant_model_description.json", **{f"{DOWN}weight": "W8A8"})
    with pytest.raises(ValueError, match=r"experts\.3\.down_proj\.weight is W8A8\."):
        MoELayer.from_checkpoint(folder, 1)


def test_the_attentions_quantisation_does_not_matter(folder):
    block = checkpoints.save(folder, form="compressed-tensors")
    attention = {"targets": ["re:.*self_attn.*"], "weights": {"num_bits": 4}}
    edit_json(folder / "config.json", quantization_config=compressed_tensors(a=W8A8, b=attention))
    assert_same_layer(folder, block)
