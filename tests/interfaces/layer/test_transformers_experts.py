"""`experts_implementation="pypto_moe"` against transformers' own loop over the experts."""

import copy

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

import pypto_moe
from pypto_moe.interfaces.model.comparison import row_error
from pypto_moe.interfaces.runtime import dispatch
from pypto_moe.interfaces.runtime.log import warn_once
from support import hf_blocks
from support.cases import assert_identical
from support.hf_models import small_model

REFUSED = {
    "ergo": "a norm after each expert",
    "gpt_oss": "a bias",
    "muse_spark": "a norm after each expert",
    "nemotron_h": r"an ungated activation \(ReLUSquaredActivation\)",
    "openai_privacy_filter": "a bias",
}


@pytest.fixture(autouse=True)
def registered():
    pypto_moe.register_transformers()


def experts_of(family, **changes):
    return hf_blocks.build(hf_blocks.named(family), **changes).experts


def on_our_kernels(experts):
    experts = copy.deepcopy(experts).bfloat16()
    experts.config._experts_implementation = "pypto_moe"
    return experts


def inputs(tokens=6):
    weights, ids = torch.rand(tokens, 16).bfloat16().topk(2)
    return (6 * torch.randn(tokens, 64)).bfloat16(), ids, weights


def error(ours, experts):
    x, ids, weights = inputs()
    return row_error(ours(x, ids, weights), experts(x.float(), ids, weights.float()))


def test_a_model_runs_records_its_logits_and_saves(device, tmp_path):
    original, ids = small_model("glm4_moe").bfloat16(), torch.randint(64, (1, 3))
    original.save_pretrained(tmp_path / "first")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "first", experts_implementation="pypto_moe").to(device)
    actual, expected = model(ids.to(device), output_router_logits=True), original(ids, output_router_logits=True)
    assert row_error(actual.logits.detach(), expected.logits) < 0.02
    assert row_error(actual.router_logits[0].detach(), expected.router_logits[0]) < 0.02
    model.save_pretrained(tmp_path / "second")
    again = AutoModelForCausalLM.from_pretrained(tmp_path / "second").state_dict()
    assert [name for name, tensor in original.state_dict().items() if not (again[name] == tensor).all()] == []


@pytest.mark.parametrize("family", ["glm4_moe", "aria"], ids=["out-in", "in-out"])
def test_the_kernel_reads_the_models_own_weights(family):
    experts, launches = on_our_kernels(experts_of(family)), []
    with dispatch.intercept(launches.append):
        experts(*inputs(2))
    (launch,) = launches
    assert [launch.tensors[name].data_ptr() for name in ("w13", "w2")] == [w.data_ptr() for w in experts.parameters()]


def test_compiles_as_one_graph(device):
    experts = on_our_kernels(small_model("glm4_moe").model.layers[-1].mlp.experts).to(device)
    weights, ids = torch.rand(3, 16).topk(4)
    given = [tensor.to(device) for tensor in (torch.randn(3, 192).bfloat16(), ids, weights)]
    assert_identical(torch.compile(experts, fullgraph=True, backend="aot_eager")(*given), experts(*given))


def test_compiled_code_is_not_reused_for_another_limit():
    launches = []
    with dispatch.intercept(launches.append):
        for limit in (10.0, 2.0):
            experts = on_our_kernels(experts_of("deepseek_v4", swiglu_limit=limit))
            torch.compile(experts, fullgraph=True, backend="aot_eager")(*inputs(2))
    assert [launch.options["activation"].swiglu_limit for launch in launches] == [10.0, 2.0]


@pytest.mark.usefixtures("ops_in_torch")
def test_all_experts_are_right_or_refused_by_name():
    computed = 0
    for name in hf_blocks.names():
        experts, family = getattr(hf_blocks.build(name), "experts", None), name.split(".")[0]
        if family in REFUSED:
            with pytest.raises(ValueError, match=f"Experts has {REFUSED[family]}"):
                on_our_kernels(experts)(*inputs())
        elif hasattr(experts, "_apply_gate"):
            assert error(on_our_kernels(experts), experts) < 0.02, name
            computed += 1
    assert computed >= 60


@pytest.mark.usefixtures("ops_in_torch")
def test_ungated_gelu():
    experts = experts_of("nemotron_h", mlp_hidden_act="gelu")
    assert error(on_our_kernels(experts), experts) < 0.02


@pytest.mark.usefixtures("ops_in_torch")
def test_follows_a_setting_that_changes_between_calls():
    experts = experts_of("deepseek_v4")
    ours = on_our_kernels(experts)
    ours(*inputs())
    ours.limit = experts.limit = 1.5
    assert error(ours, experts) < 0.02


@pytest.mark.usefixtures("ops_in_torch")
def test_another_ranks_expert_adds_nothing():
    experts, (x, ids, weights) = experts_of("mixtral"), inputs()
    ours = on_our_kernels(experts)
    ours._is_expert_parallel = True
    expected = experts(x.float(), ids[:, :1], weights[:, :1].float())
    ids[:, 1] = 16
    assert row_error(ours(x, ids, weights), expected) < 0.02


def test_fp32_weights_are_refused_with_the_mend():
    with pytest.raises(TypeError, match=r"MixtralExperts has torch.float32. Load the model with dtype=torch.bfloat16"):
        on_our_kernels(experts_of("mixtral")).float()(*inputs())


@pytest.mark.parametrize("is_set_later", [False, True])
@pytest.mark.parametrize(
    ("family", "kind", "warnings"),
    [
        ("llama4_text", AutoModelForCausalLM, 1),
        ("llama4_text", AutoModel, 1),
        ("llama", AutoModelForCausalLM, 1),
        ("mixtral", AutoModelForCausalLM, 0),
        ("qwen3_vl_moe", AutoModel, 0),
    ],
)
def test_a_model_that_ignores_the_setting_says_so(caplog, family, kind, warnings, is_set_later):
    warn_once.cache_clear()
    config = AutoConfig.for_model(family)
    config.get_text_config().num_hidden_layers = 1
    with torch.device("meta"):
        model = kind.from_config(config, experts_implementation="eager" if is_set_later else "pypto_moe")
    if is_set_later:
        model.set_experts_implementation("pypto_moe")
    assert sum(f"has no effect on this {family}" in message for message in caplog.messages) == warnings
    assert sum(record.name == "pypto_moe" for record in caplog.records) == warnings
