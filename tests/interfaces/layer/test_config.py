"""`config.json` as people have it."""

import json

import pytest
import transformers

from pypto_moe.interfaces.layer.checkpoint.config import moe_config, read_config
from pypto_moe.kernels.specs import Activation
from pypto_moe.tools.common.presets import PRESETS
from support.models import changed

pytestmark = pytest.mark.quick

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
    assert "norm_topk_prob" not in document["text_config"] and moe_config(document).routing.renormalize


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


def test_a_router_that_transformers_cannot_load_is_as_stated():
    stated = {"scoring_func": "softmax", "topk_method": "group_limited_greedy", "n_shared_experts": None}
    groups = {"num_expert_group": 4, "topk_group": 2, "norm_topk_prob": False}
    changes = {"scoring": "softmax", "has_bias": False, "shared_experts": 0, "renormalize": False}
    assert moe_config(GLM | stated | groups) == changed(PRESETS["glm-4.5"], groups=4, kept_groups=2, **changes)


def test_all_that_a_config_with_no_model_type_says_counts():
    stated = {"model_type": None, "scoring_func": "sqrtsoftplus", "swiglu_limit": 7, "swiglu_beta": 1}
    assert moe_config(GLM | stated) == changed(
        PRESETS["glm-4.5"], scoring="sqrtsoftplus", swiglu_limit=7, swiglu_beta=1
    )
    gated = moe_config(GLM | {"model_type": None, "shared_expert_intermediate_size": 512})
    assert gated.gated_shared and gated.shared_width == 512


def test_minimax_m3_as_published():
    stated = {"model_type": "minimax_m3_text", "hidden_act": "swigluoai", "n_shared_experts": 1, "swiglu_limit": 6.0}
    config = moe_config({"model_type": "minimax_m3_vl", "text_config": stated})
    assert config.activation == Activation(swiglu_limit=6.0, swiglu_alpha=1.702, swiglu_beta=1.0)


@pytest.mark.parametrize("stated", [{"num_hash_layers": 2}, {"mlp_layer_types": ["hash_moe", "hash_moe", "moe"]}])
def test_which_layers_route_by_token_id(stated):
    configs = [moe_config({"model_type": "deepseek_v4"} | stated, layer) for layer in (1, 2, 3, None)]
    assert [(config.hash_vocabulary, config.has_bias) for config in configs] == [(129280, False), *[(0, True)] * 3]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"swiglu_limits": [0, 7.0]}, "asks for a SwiGLU limit for each layer"),
        ({"model_type": "glm5_next", "swiglu_limit": "7"}, "swiglu_limit must be"),
        ({"model_type": "gpt_oss"}, "model_type must be .* got 'gpt_oss'"),
        ({"hidden_act": "swigluoai"}, "hidden_act"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"model_type": "deepseek_v4", "scoring_func": "relu"}, "scoring_func"),
        ({"swiglu_limit": 7.0}, "swiglu_limit = 7.0 would change the result"),
        ({"score_function": "softmax"}, "score_function = 'softmax' would change the result"),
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


def test_fields_that_only_vllm_reads_count():
    stated = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "norm_topk_prob": True, "num_experts_per_tok": 6}
    config = moe_config({"model_type": "deepseek_v2"} | stated)
    assert (config.routing.scoring, config.has_bias, config.routing.renormalize) == ("sigmoid", True, True)
    config = moe_config({"model_type": "qwen3_moe", "shared_expert_intermediate_size": 96})
    assert config.gated_shared and config.shared_width == 96


@pytest.mark.parametrize(
    "stated",
    [{"swiglu_limit": 0}, {"n_group": 4, "topk_group": 4}, {"shared_expert_intermediate_size": 0}, {"n_group": 1}],
)
def test_an_unread_field_that_changes_nothing_is_accepted(stated):
    assert moe_config({"model_type": "mixtral"} | stated) == moe_config({"model_type": "mixtral"})
