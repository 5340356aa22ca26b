"""Quantised checkpoints. The oracle is a transformers block that holds the weights which they stand for."""

import itertools
import sys

import pytest
import torch

from pypto_moe import MoELayer
from pypto_moe.interfaces.layer.checkpoint.quantization import group_of
from pypto_moe.interfaces.layer.checkpoint.source import Checkpoint
from pypto_moe.interfaces.layer.source import PROJECTIONS
from support import families, quantized
from support.checkpoints import W8A8, compressed_tensors, edit_json, edit_tensors, error_of_source
from support.quantized import FORMS, W4A16, Form

# The most that loading adds to the weights' RMS error with quant="w8a8". docs/checkpoints.md quotes what this prints.
ADDED_ERROR = dict.fromkeys(FORMS, 0.008) | dict.fromkeys(["int8", "ModelSlim int8", "ModelSlim int4"], 1e-7)


@pytest.mark.parametrize("form", FORMS)
def test_each_form(tmp_path, form):
    block = quantized.save(tmp_path, FORMS[form])
    assert error_of_source(tmp_path, block) < 1e-5

    meant = block.experts.gate_up_proj.mT
    int8, wide = (MoELayer.from_checkpoint(tmp_path, 1, quant) for quant in ("w8a8", None))
    errors = [float((w - meant).norm() / meant.norm()) for w in (int8.w13 * int8.w13_scale[:, None], wide.w13)]
    print(f"{form}: {errors[0]:.2%} in int8, {errors[1]:.2%} in bf16")
    assert errors[0] < ADDED_ERROR[form] and errors[1] < 0.002

    source = Checkpoint(tmp_path, 1)  # a rank's share may cut through blocks, groups and packed words
    for name, part in itertools.product(PROJECTIONS, (slice(0, 1), slice(37, 101))):
        whole = source.projection(2, name).as_float()
        assert source.projection(2, name, part).as_float().equal(whole[part] if name == "down_proj" else whole[:, part])


@pytest.mark.parametrize("transposed", [False, True])
def test_fp8_stacks(tmp_path, transposed):
    """As Qwen3-VL is published."""
    model = families.new_model("qwen3_vl_moe")
    model.save_pretrained(tmp_path, save_original_format=False)
    block = families.moe_block(model)

    def quantize(tensors):
        for name, stack in block.experts.named_parameters():
            stored, meant = zip(*map(FORMS["fp8 in blocks"].encode, stack), strict=True)
            stack.copy_(torch.stack(meant))
            for part in stored[0]:
                tensor = torch.stack([each[part].T if transposed else each[part] for each in stored])
                tensors[f"model.language_model.layers.1.mlp.experts.{name}{part.removeprefix('weight')}"] = tensor

    edit_tensors(tmp_path, quantize)
    edit_json(tmp_path / "config.json", quantization_config=quantized.BLOCKS)
    assert error_of_source(tmp_path, block) < 1e-5


@pytest.mark.parametrize("form", ["ModelSlim int8", "fp8 in blocks", "int4 in groups"])
@pytest.mark.parametrize(
    ("kept", "routed", "shared"),
    [
        ("shared", torch.int8, torch.bfloat16),
        ("shared_experts.down", torch.int8, torch.bfloat16),
        (".experts.", torch.bfloat16, torch.int8),
        ("experts.", torch.bfloat16, torch.bfloat16),
    ],
)
def test_what_is_kept_in_16_bits_stays_so(tmp_path, form, kept, routed, shared):
    block = quantized.save(tmp_path, FORMS[form], kept)
    layer = MoELayer.from_checkpoint(tmp_path, 1)
    assert (layer.w2.dtype, layer.shared_w2.dtype) == (routed, shared)
    if shared == torch.bfloat16:
        assert layer.shared_w2.float().equal(block.shared_experts.down_proj.weight.T)


def test_conversions_are_logged_once(tmp_path, caplog):
    quantized.save(tmp_path / "a", FORMS["fp8 in blocks"], kept="shared")
    quantized.save(tmp_path / "b", FORMS["int8"])
    for name in "aab":
        MoELayer.from_checkpoint(tmp_path / name, 1)
    assert [record.message for record in caplog.records if record.name == "pypto_moe"] == [
        f"{tmp_path / 'a'}: routed experts converted from fp8 in 128 x 128 blocks to int8; "
        "shared expert kept in 16 bits, as stored."
    ]


@pytest.mark.parametrize("order", [1, -1])
def test_each_part_follows_its_own_group(tmp_path, order):
    groups = [("routed", W8A8 | {"targets": [r"re:.*\.experts\.\d+\..*"]}), ("others", W4A16)][::order]
    form = Form(quantized.integers(127), compressed_tensors(**dict(groups)), encode_shared=quantized.packed_int4(32))
    assert error_of_source(tmp_path, quantized.save(tmp_path, form)) < 1e-5


def test_targets_match_as_in_compressed_tensors():
    """We match them ourselves, so that W8A8 checkpoints load without that library."""
    from compressed_tensors.utils import match_targets

    name, module = "model.layers.1.mlp.experts.0.up_proj", torch.nn.Linear(1, 1)
    targets = [name, "re:.*up_proj$", "re:.*experts", "re:experts", "Linear", "Embedding", "model.layers.1"]
    for chosen in itertools.chain(*(itertools.permutations(targets, count) for count in (1, 2, 3))):
        best = next(iter(match_targets(name, module, chosen)), None)
        assert group_of({target: {"targets": [target]} for target in chosen}, name) == best


def test_only_packed_weights_need_the_extra(tmp_path, monkeypatch):
    for form in ("int8", "int4 in groups"):
        quantized.save(tmp_path / form, FORMS[form])
    for module in [name for name in sys.modules if name.startswith("compressed_tensors")]:
        monkeypatch.setitem(sys.modules, module, None)
    assert MoELayer.from_checkpoint(tmp_path / "int8", 1).w2.dtype == torch.int8
    with pytest.raises(ImportError, match="pip install 'compressed-tensors"):
        MoELayer.from_checkpoint(tmp_path / "int4 in groups", 1)


def test_fp4_experts_whose_config_does_not_say_so(tmp_path):
    block = quantized.save(tmp_path, FORMS["fp4 of DeepSeek-V4"])
    edit_json(tmp_path / "config.json", quantization_config=quantized.BLOCKS)
    assert error_of_source(tmp_path, block) < 1e-5
    edit_json(tmp_path / "config.json", expert_dtype="fp8")
    with pytest.raises(ValueError, match="expert_dtype is fp8"):
        MoELayer.from_checkpoint(tmp_path, 1)
