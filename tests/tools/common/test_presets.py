"""What `--model` takes."""

import json
import re
import sys
from pathlib import Path

import pytest
import transformers

from pypto_moe.kernels.specs import Routing
from pypto_moe.tools.common import options
from pypto_moe.tools.common.presets import PRESETS, find_model
from pypto_moe.tools.workloads import WORKLOADS

pytestmark = [pytest.mark.any_pypto, pytest.mark.quick]


@pytest.mark.parametrize(
    ("text", "weight", "rows"),
    [
        ("k=2048,n=7168,e=8", (8, 2048, 7168), 576),
        ("e=32, k=64, n=256", (32, 64, 256), 576),
        ("n=96,e=3,k=32", (3, 32, 96), 216),
    ],
)
def test_sizes_in_any_order(text, weight, rows):
    arguments = options.workload("grouped_matmul_finalize_routing", text, 72, None).arguments(values=False)
    assert (arguments["w"].shape, len(arguments["x"])) == (weight, rows)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("k=64", "lacks n and e"),
        ("k=64,n=64,e=2,m=5", "'m' is unknown"),
        ("k=64,n=64,k=32", "'k' is repeated"),
        ("k=64,n=0,e=2", "n in --model must be a positive integer, got '0'"),
        ("k=2k,n=64,e=2", "k in --model must be a positive integer, got '2k'"),
        ("runs/lr=3/config.json", "an existing config.json"),
    ],
)
def test_bad_sizes(text, message):
    with pytest.raises(ValueError, match=message):
        find_model(text)


@pytest.mark.any_pypto
@pytest.mark.parametrize("op", WORKLOADS)
@pytest.mark.parametrize("preset", PRESETS)
def test_every_op_takes_every_preset(command, preset, op):
    """`tune --show` builds the workload as `bench` and `verify` do."""
    ranks = ["--ep", 32] if op == "grouped_matmul_finalize_routing" else []
    done = command("tune", "--show", "--op", op, "--model", preset, "--tokens", 16, *ranks)
    kernels = {"logits_and_shared": ["moe_fusion"], "moe_layer": ["moe_fusion", "fused_experts"]}  # over 8 ranks
    assert done.status == 0 and re.findall(r"^\w+", done.out, re.MULTILINE) == kernels.get(op, [op])


def config_file(folder, **document):
    (folder / "config.json").write_text(json.dumps(document))
    return str(folder / "config.json")


def test_a_family_without_a_row_is_read_from_its_block(tmp_path):
    sizes = {"hidden_size": 320, "moe_intermediate_size": 96, "moe_num_experts": 24, "moe_num_shared_experts": 2}
    model = find_model(config_file(tmp_path, model_type="ernie4_5_moe", moe_k=5, num_hidden_layers=2, **sizes))
    assert (model.hidden, model.intermediate, model.experts, model.shared_width) == (320, 96, 24, 192)
    assert model.has_bias and model.routing == Routing(top_k=5, scoring="softmax", renormalize=True)


def test_a_shared_expert_outside_the_block_is_logged(tmp_path, caplog):
    fields = {"num_hidden_layers": 1, "hidden_size": 128, "shared_intermediate_size": 64}
    assert find_model(config_file(tmp_path, model_type="granitemoeshared", **fields)).shared_width == 0
    assert "keeps its shared expert outside its MoE block" in caplog.text


LISTED = (Path(__file__).parents[3] / "docs/layer.md").read_text().split("### Blocks that work")[1].split("#")[0]
# What a family's default config leaves open.
COMPLETIONS = {
    "deepseek_ocr2": {"text_config": {"num_experts_per_tok": 6}},
    "deepseek_v2": {"num_experts_per_tok": 6},
    "dots1": {"n_routed_experts": 128, "num_experts_per_tok": 6, "n_shared_experts": 2},
}


@pytest.mark.sweep
@pytest.mark.parametrize("family", re.findall(r"`(\w+)`", LISTED))
def test_every_listed_family(tmp_path, family):
    config = transformers.AutoConfig.for_model(family, **COMPLETIONS.get(family, {}))
    config.save_pretrained(tmp_path)
    model = find_model(str(tmp_path))
    assert model.hidden == config.get_text_config().hidden_size and 1 <= model.top_k <= model.experts


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"model_type": "gpt_oss"}, "GptOssExperts has a bias"),
        ({"model_type": "llama"}, "this llama model has no MoE block"),
        ({"model_type": "no_such"}, "model_type 'no_such' is known neither to pypto-moe nor to transformers"),
        ({"model_type": "ernie4_5_moe", "hidden_size": "wide"}, "transformers cannot build .*hidden_size"),
    ],
)
def test_a_model_that_cannot_be_read(tmp_path, document, message):
    with pytest.raises(ValueError, match=rf"config\.json: {message}"):
        find_model(config_file(tmp_path, num_hidden_layers=2, **document))


def test_without_transformers(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert find_model(config_file(tmp_path, model_type="mixtral")).experts == 8
    with pytest.raises(ValueError, match="'ernie4_5_moe' needs transformers"):
        find_model(config_file(tmp_path, model_type="ernie4_5_moe"))


@pytest.mark.parametrize(
    ("fields", "method"),
    [
        ({"quantization_config": {"quant_method": "awq", "bits": 4}}, "awq"),
        ({"text_config": {"quantization_config": {"quant_method": "fp8"}}}, "fp8"),
        ({"quantize": "w4a16"}, "w4a16"),
        ({}, None),
    ],
)
def test_a_quantisation_that_is_not_used_is_logged(tmp_path, caplog, fields, method):
    find_model(config_file(tmp_path, model_type="mixtral", **fields))
    assert re.findall(r"quantised with (\w+), but --model takes only", caplog.text) == ([method] if method else [])
