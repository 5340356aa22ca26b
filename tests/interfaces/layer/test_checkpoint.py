"""Loading a layer from a folder. Equal buffers mean equal results, so few of these tests run a kernel."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from pypto_moe import MoELayer
from pypto_moe.interfaces.model.comparison import row_error
from support import checkpoints
from support.checkpoints import MLP, W8A8, compressed_tensors, edit_json, edit_tensors
from support.hf_models import FAMILIES

DOWN = f"{MLP}experts.3.down_proj."


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "我的 模型 [v1]"


def with_transforms(*locations):
    steps = [{"targets": ["Linear"], "location": location} for location in locations]
    return compressed_tensors(a=W8A8) | {"transform_config": {"config_groups": {"R": {"apply": steps}}}}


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


INDEX = "model.safetensors.index.json"


def _link_the_index(folder):
    (folder / INDEX).rename(folder / "quant_model_weights.safetensors.index.json")
    (folder / INDEX).symlink_to("quant_model_weights.safetensors.index.json")


def _leave_an_index_without_shards(folder):
    if (folder / INDEX).exists():
        (folder / INDEX).rename(folder / "quant_model_weights.safetensors.index.json")
    (folder / INDEX).write_text(json.dumps({"weight_map": {f"{DOWN}weight": "model-00001-of-00099.safetensors"}}))


def _leave_other_weights(folder):
    for name in ("model-00001-of-00099", "consolidated", "model.fp16"):
        save_file({f"{DOWN}weight": torch.zeros(192, 128)}, folder / f"{name}.safetensors")
    (folder / "old.safetensors.index.json").write_text('{"weight_map": {"x": "consolidated.safetensors"}}')
    (folder / "half_downloaded.safetensors").write_bytes(b"\0" * 5)


def _leave_an_unsharded_file(folder):
    save_file({f"{DOWN}weight": torch.zeros(192, 128)}, folder / "model.safetensors")


def _move_a_tensor_to_a_side_file(folder):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file({f"{DOWN}weight": tensors.pop(f"{DOWN}weight")}, folder / "mtp.safetensors")
    save_file(tensors, folder / "model.safetensors")


def _drop_a_tensor_from_the_index(folder):
    homes = json.loads((folder / INDEX).read_text())["weight_map"]
    edit_json(folder / INDEX, weight_map={name: shard for name, shard in homes.items() if name != f"{DOWN}weight"})


def _name_the_file_in_the_config(folder):
    (folder / "model.safetensors").rename(folder / "tuned.safetensors")
    save_file({f"{DOWN}weight": torch.zeros(1)}, folder / "model.safetensors")
    edit_json(folder / "config.json", transformers_weights="tuned.safetensors")


@pytest.mark.parametrize(
    ("shard_size", "change"),
    [
        ("300KB", _link_the_index),
        ("300KB", _leave_an_index_without_shards),
        ("300KB", _leave_other_weights),
        ("300KB", _leave_an_unsharded_file),
        ("300KB", _drop_a_tensor_from_the_index),
        ("1GB", _leave_an_index_without_shards),
        ("1GB", _leave_other_weights),
        ("1GB", _move_a_tensor_to_a_side_file),
        ("1GB", _name_the_file_in_the_config),
    ],
)
def test_which_files_count(folder, shard_size, change):
    block = checkpoints.save(folder, max_shard_size=shard_size)
    change(folder)
    assert checkpoints.error_of_source(folder, block) < 1e-5


def test_files_that_disagree_are_refused(folder):
    checkpoints.save(folder, form="modelslim")
    save_file({f"{DOWN}weight": torch.zeros(192, 128)}, folder / "other.safetensors")
    with pytest.raises(ValueError, match="is in both"):
        MoELayer.from_checkpoint(folder, 1)
    for path in list(folder.glob("*.safetensors")):
        (folder / f"{path.name}.index.json").write_text(json.dumps({"weight_map": {"x": path.name}}))
    with pytest.raises(ValueError, match="disagree"):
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
        (f"{MLP}shared_expert_gate.weight", torch.ones(1, 192), "has shared_expert_gate.weight"),
        ("model.layers.1.ffn.gate.weight", torch.ones(16, 192), "which mean the same"),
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
        ({"quant_method": "fp8", "activation_scheme": "static"}, "activation_scheme is static"),
        (compressed_tensors(a=W8A8 | {"weights": {"num_bits": 3}}), "weights.num_bits = 3"),
        (compressed_tensors(a=W8A8 | {"weights": {"type": "float", "num_bits": 4}}), "weights.type = float"),
        (compressed_tensors(a=W8A8 | {"weights": {"type": "float"}}), "must have dtype torch.float8_e4m3fn"),
        (compressed_tensors(a=W8A8 | {"weights": {"strategy": "group", "group_size": 0}}), "malformed"),
        (compressed_tensors(a=W8A8 | {"weights": {"symmetric": False}}), "has no zero point"),
        (compressed_tensors(a=W8A8 | {"input_activations": {"dynamic": False}}), "dynamic = False"),
        (with_transforms("weight_input", "input"), "R of its transform_config transforms the input"),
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


def test_transforms_that_are_already_in_the_weights(folder):
    block = checkpoints.save(folder, form="compressed-tensors")
    edit_json(folder / "config.json", quantization_config=with_transforms("weight_input", "weight_output"))
    assert_same_layer(folder, block)


@pytest.mark.parametrize("shard_size", ["300KB", "1GB"])
@pytest.mark.parametrize("target", ["mlp.experts.3.down_proj", "mlp.experts", "mlp.gate"])
def test_an_adapter_for_the_block_is_refused(folder, shard_size, target):
    block, adapter = checkpoints.save(folder, max_shard_size=shard_size), folder / "adapter_model.safetensors"
    elsewhere = ("layers.1.self_attn.q_proj", "layers.0.mlp.up_proj", "layers.11.mlp.gate")
    save_file({f"base_model.model.model.{name}.lora_A.weight": torch.ones(2) for name in elsewhere}, adapter)
    assert_same_layer(folder, block)
    save_file({f"base_model.model.model.layers.1.{target}.lora_A.weight": torch.ones(2)}, adapter)
    with pytest.raises(ValueError, match=rf"LoRA adapter.*adapter_model\.safetensors holds .*{target}"):
        MoELayer.from_checkpoint(folder, 1)


def _move_the_block(folder, prefix):
    def move(tensors):
        for name in [name for name in tensors if name.startswith(MLP)]:
            tensors[name.replace("model.layers.1", prefix)] = tensors.pop(name)

    edit_tensors(folder, move)


@pytest.mark.parametrize("prefix", ["mtp.layers.0", "model.mtp.layers.0", "mtp.0"])
def test_draft_layers_are_numbered_after_the_models_own(folder, prefix):
    block = checkpoints.save(folder)
    _move_the_block(folder, prefix)
    edit_json(folder / "config.json", num_hidden_layers=1)
    assert_same_layer(folder, block)


def test_a_layer_that_cannot_be_loaded_is_located(folder):
    checkpoints.save(folder)
    _move_the_block(folder, "eagle.decoder")
    with pytest.raises(ValueError, match=r"cannot be loaded: eagle\.decoder\.mlp in model\.safetensors"):
        MoELayer.from_checkpoint(folder, 1)
    checkpoints.save(folder / "sharded", max_shard_size="300KB")
    save_file({"model.layers.2.mlp.gate.weight": torch.ones(1)}, folder / "sharded/mtp.safetensors")
    with pytest.raises(ValueError, match=r"layer 2 .* lies in mtp\.safetensors, which its index does not list"):
        MoELayer.from_checkpoint(folder / "sharded", 2)
