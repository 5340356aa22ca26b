"""Each row of `FAMILIES` against the family's transformers model and config class."""

import dataclasses
import json

import pytest
import torch
import transformers

from pypto_moe import MoELayer
from pypto_moe.interfaces.layer.checkpoint.config import OTHER_NAMES, family_of, moe_config
from pypto_moe.interfaces.layer.checkpoint.families import FAMILIES, PLAIN
from pypto_moe.interfaces.model.comparison import row_error
from pypto_moe.tools.common.presets import find_model
from support import families
from support.checkpoints import edit_json, edit_tensors, error_of_source
from support.families import MODELS

# Any value but the usual, for each field that some family reads.
UNUSUAL = {
    "scoring_func": "sigmoid",
    "n_group": 2,
    "topk_group": 1,
    "routed_scaling_factor": 3.25,
    "swiglu_limit": 2.5,
    "swiglu_alpha": 1.25,
    "swiglu_beta": 0.5,
}


@pytest.mark.parametrize("original_format", [True, False])
@pytest.mark.parametrize("family", MODELS)
def test_what_save_pretrained_writes(tmp_path, family, original_format):
    model = families.small_model(family)
    model.save_pretrained(tmp_path, save_original_format=original_format)
    assert error_of_source(tmp_path, families.moe_block(model)) < 1e-5
    assert find_model(str(tmp_path / "config.json")).experts == families.EXPERTS


@pytest.mark.parametrize("family", MODELS)
def test_a_field_counts_if_the_model_reads_it(tmp_path, family):
    """transformers builds the oracle from the edited config."""
    model = families.small_model(family)
    model.save_pretrained(tmp_path)
    document = json.loads((tmp_path / "config.json").read_text())
    fields, usual = document.get("text_config", document), moe_config(document)
    unusual = UNUSUAL | {"norm_topk_prob": not usual.routing.renormalize}
    unusual |= {"scoring_func": "softmax"} if usual.routing.scoring == "sigmoid" else {}
    for name, value in unusual.items():
        spelling = next((other for other in OTHER_NAMES.get(name, ()) if other in fields), name)
        if name in family_of(document).defaults:
            fields[spelling] = value
    (tmp_path / "config.json").write_text(json.dumps(document))
    edited = type(model)(transformers.AutoConfig.from_pretrained(tmp_path)).eval().requires_grad_(False)
    edited.set_experts_implementation("eager")
    edited.load_state_dict(model.state_dict())
    assert error_of_source(tmp_path, families.moe_block(edited)) < 1e-5


@pytest.mark.parametrize("family", FAMILIES)
def test_no_field_is_dropped(family):
    """Each either reaches the config, or is refused by name."""
    bare = {"model_type": family, "num_experts_per_tok": 2}
    usual = moe_config(bare)
    for stated, meant in [
        ({"scoring_func": "sqrtsoftplus"}, {"scoring": "sqrtsoftplus"}),
        ({"norm_topk_prob": not usual.routing.renormalize}, {"renormalize": not usual.routing.renormalize}),
        ({"route_norm": not usual.routing.renormalize}, {"renormalize": not usual.routing.renormalize}),
        ({"use_routing_bias": not usual.has_bias}, {"has_bias": not usual.has_bias}),
        ({"topk_method": "noaux_tc", "n_group": 2, "topk_group": 1}, {"groups": 2, "has_bias": True}),
        ({"routed_scaling_factor": 3.25}, {"factor": 3.25}),
        ({"swiglu_limit": 2.5}, {"swiglu_limit": 2.5}),
        ({"swiglu_alpha": 1.25}, {"swiglu_alpha": 1.25}),
        ({"shared_expert_intermediate_size": 96}, {"shared_width": 96}),
    ]:
        try:
            config = moe_config(bare | stated)
        except ValueError as error:
            assert any(f"{name} = " in str(error) for name in stated)
        else:
            found = (
                vars(config) | vars(config.routing) | vars(config.activation) | {"shared_width": config.shared_width}
            )
            assert {name: found[name] for name in meant} == meant


@pytest.mark.parametrize("family", FAMILIES)
def test_every_default_is_that_of_the_config_class(family):
    theirs = transformers.AutoConfig.for_model(family.replace("kimi_k2", "kimi_k25")).get_text_config()
    row = FAMILIES[family]
    sizes = zip(("hidden_size", "n_routed_experts", "num_experts_per_tok", row.width), row.sizes, strict=True)
    for name, default in (dict(sizes) | row.defaults).items():
        spellings = (name, f"default_{name}", *OTHER_NAMES.get(name, ()))
        assert {getattr(theirs, other) for other in spellings if hasattr(theirs, other)} == {default}, name
    assert set(row.fixed) <= set(PLAIN)

    bare = {"model_type": family} | ({"num_experts_per_tok": 6} if row.sizes[2] is None else {})
    assert dataclasses.asdict(moe_config(bare)) == dataclasses.asdict(moe_config(theirs.to_dict() | bare))


def test_deepseek_v4_as_published(tmp_path):
    """It has no `model.` prefix, an int32 table with an unread bias beside it, and a count of hash layers."""
    model = families.small_model("deepseek_v4")
    model.save_pretrained(tmp_path)

    def publish(tensors):
        for name in list(tensors):
            tensor = tensors.pop(name)
            tensors[name.removeprefix("model.")] = tensor.int() if name.endswith("tid2eid") else tensor
        tensors["layers.0.ffn.gate.bias"] = torch.ones(families.EXPERTS)

    edit_tensors(tmp_path, publish)
    edit_json(tmp_path / "config.json", mlp_layer_types=None, num_hash_layers=1, topk_method="noaux_tc")
    for layer in (0, 1):
        assert error_of_source(tmp_path, families.moe_block(model, layer), layer) < 1e-5


CHEAP = [("deepseek_v4", 0), ("qwen3_5_moe", 1)]


@pytest.mark.parametrize(
    ("family", "layer"), [*CHEAP, *(pytest.param(m, 1, marks=pytest.mark.sweep) for m in MODELS if (m, 1) not in CHEAP)]
)
def test_on_the_kernels(device, tmp_path, family, layer):
    model, (x, input_ids) = families.small_model(family), families.tokens(2)
    model.save_pretrained(tmp_path)
    ours = MoELayer.from_checkpoint(tmp_path, layer, None, device=device)
    result = ours(x.to(device, torch.bfloat16), input_ids.to(device))
    assert row_error(result, families.run_block(families.moe_block(model, layer), x, input_ids)) < 0.015
