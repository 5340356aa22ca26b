"""`config.json` as people have it."""

import json
from dataclasses import replace

import pytest
import transformers

from pypto_moe.interfaces.layer.config import moe_config, read_config
from pypto_moe.tools.common.presets import PRESETS

GLM = {
    "model_type": "glm4_moe",
    "hidden_size": 5120,
    "n_routed_experts": 160,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1536,
    "routed_scaling_factor": 2.5,
    "_name_or_path": "模型",
}


@pytest.mark.parametrize(
    ("family", "preset"), [("glm4_moe", "glm-4.5-air"), ("deepseek_v3", "deepseek-v3"), ("qwen3_moe", "qwen3-30b-a3b")]
)
def test_the_presets_agree_with_transformers(family, preset):
    assert moe_config(transformers.AutoConfig.for_model(family, norm_topk_prob=True).to_dict()) == PRESETS[preset]


def test_qwen3_vl_renormalises_without_saying_so():
    document = transformers.AutoConfig.for_model("qwen3_vl_moe").to_dict()
    assert "norm_topk_prob" not in document["text_config"] and moe_config(document).renormalize


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_encodings_and_line_ends(tmp_path, encoding):
    text = json.dumps(GLM, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(text.encode(encoding))
    assert read_config(tmp_path) == read_config(tmp_path / "config.json") == PRESETS["glm-4.5"]


@pytest.mark.parametrize(
    "document",
    [
        {"model_type": "glm4v_moe", "hidden_size": 7, "text_config": GLM},
        GLM | {"n_group": None, "topk_group": None, "swiglu_limit": None},
        GLM | {"model_type": "deepseek_v3", "n_group": None, "topk_group": None},
        GLM | {"n_routed_experts": None, "num_local_experts": 160, "num_experts_per_token": 8},
        GLM | {"model_type": None, "shared_expert_intermediate_size": 0},
    ],
)
def test_spellings_of_one_model(document):
    assert moe_config(document) == PRESETS["glm-4.5"]


def test_stated_options_beat_the_familys():
    stated = {"scoring_func": "softmax", "topk_method": "group_limited_greedy", "n_shared_experts": None}
    groups = {"num_expert_group": 4, "topk_group": 2, "norm_topk_prob": False}
    changes = {"scoring": "softmax", "has_bias": False, "shared_experts": 0, "renormalize": False}
    assert moe_config(GLM | stated | groups) == replace(PRESETS["glm-4.5"], groups=4, kept_groups=2, **changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"swiglu_limit": 7.0}, "swiglu_limit = 7.0 asks for a SwiGLU limit"),
        ({"model_type": "qwen2_moe", "shared_expert_intermediate_size": 512}, "a gated shared expert"),
        ({"model_type": "mixtral"}, "model_type must be .* got 'mixtral'"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"scoring_func": "sqrtsoftplus"}, "scoring_func"),
        ({"num_experts": 128}, "must agree"),
        ({"n_routed_experts": None}, "n_routed_experts or num_experts .* is missing"),
        ({"hidden_size": "5120"}, "hidden_size must be an int"),
        ({"norm_topk_prob": "false"}, "norm_topk_prob must be a bool"),
        ({"n_group": 7}, "n_group must divide"),
        ({"n_group": 8, "topk_group": None}, "topk_group is missing"),
    ],
)
def test_errors_name_the_file_and_the_field(tmp_path, changes, message):
    (tmp_path / "config.json").write_text(json.dumps(GLM | changes))
    with pytest.raises(ValueError, match=rf"config\.json: .*{message}"):
        read_config(tmp_path)


@pytest.mark.parametrize(("text", "message"), [("", "not valid JSON"), ('{"a": 1', "line 1"), ("[]", "JSON object")])
def test_broken_files(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ValueError, match=rf"config\.json .*{message}"):
        read_config(tmp_path)
