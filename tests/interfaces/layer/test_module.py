"""`MoELayer` against the transformers blocks that it replaces."""

import copy

import pytest
import torch

from pypto_moe import MoELayer
from pypto_moe.interfaces.runtime import dispatch
from pypto_moe.tools.workloads.accuracy import row_error
from support.cases import assert_identical
from support.hf_models import FAMILIES, small_model

TOLERANCES = {"w8a8": 0.05, None: 0.01}


def last_block(family="glm4_moe", **changes):
    return small_model(family, **changes).model.layers[-1].mlp


@pytest.mark.parametrize("quant", TOLERANCES)
@pytest.mark.parametrize("family", FAMILIES)
def test_matches_the_block(device, family, quant):
    block, x = last_block(family), torch.randn(2, 5, 192).bfloat16()
    result = MoELayer.from_transformers(block, quant).to(device)(x.to(device))
    assert result.dtype == x.dtype and row_error(result, block(x.float())) < TOLERANCES[quant]


def test_obeys_the_blocks_own_options(device):
    block, x = last_block(n_shared_experts=2, norm_topk_prob=False), torch.randn(1, 2, 192).half()
    block.gate.top_k = 3
    layer = MoELayer.from_transformers(copy.deepcopy(block).half(), None, device=device)
    assert layer.w2.dtype == torch.float16 and row_error(layer(x.to(device)), block(x.float())) < 0.002


def steady_prompt(model):
    """Of many prompts, the one whose routing is least upset by noise: a near tie may fall either way in W8A8."""
    prompts = model.generate(torch.randint(64, (64, 3)), max_new_tokens=1, do_sample=False)
    noisy = copy.deepcopy(model)
    for layer in noisy.model.layers:
        layer.mlp.register_forward_hook(lambda _, __, out: out * (1 + 0.03 * torch.randn_like(out)))
    drift = torch.stack([noisy(prompts).logits for _ in range(16)]) - model(prompts).logits
    return prompts[drift.norm(dim=-1).amax((0, 2)).argmin(), None, :3]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_with_every_block_replaced_generates(device, family):
    original = small_model(family, num_hidden_layers=3 if family == "glm4_moe" else 2)
    model, prompt = copy.deepcopy(original), steady_prompt(original)
    for layer in model.model.layers:
        if hasattr(layer.mlp, "experts"):
            layer.mlp = MoELayer.from_transformers(layer.mlp)
    options = {"max_new_tokens": 2, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    generated = model.to(device).generate(prompt.to(device), **options)
    expected = original(generated.sequences[:, :-1].cpu()).logits[0, -2:]
    assert generated.sequences.shape == (1, 5) and row_error(torch.cat(generated.logits), expected) < 0.05


@pytest.mark.parametrize(
    ("family", "quant", "kernels"),
    [
        ("glm4_moe", "w8a8", ["moe_fusion", "experts_decode"]),
        ("glm4_moe", None, ["gate", "select_experts", "experts_decode", "experts_decode"]),
        ("qwen3_moe", "w8a8", ["gate", "select_experts", "experts_decode"]),
    ],
)
def test_all_of_it_runs_on_our_kernels(family, quant, kernels):
    layer, launches = MoELayer.from_transformers(last_block(family), quant), []
    with dispatch.intercept(launches.append):
        assert layer(torch.zeros(0, 3, 192).bfloat16()).shape == (0, 3, 192)
        layer(torch.zeros(192).bfloat16())
    assert [launch.kernel.name for launch in launches] == kernels


def test_compiles_as_one_graph(device):
    layer, x = MoELayer.from_transformers(last_block(), device=device), torch.randn(1, 2, 192).bfloat16().to(device)
    assert_identical(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))


def test_casting_the_model_narrows_nothing():
    layer = MoELayer.from_transformers(last_block())
    before = copy.deepcopy(layer.state_dict())
    after = torch.nn.Sequential(layer).half()[0].state_dict()
    assert_identical(tuple(after.values()), tuple(before.values()))
    assert {tensor.device.type for tensor in layer.to("meta").buffers()} == {"meta"}


def test_the_state_dict_keeps_format_1():
    state = MoELayer.from_transformers(last_block()).state_dict()
    shapes = {"w13": [192, 256], "w13_scale": [256], "w2": [128, 192], "w2_scale": [192]}
    expected = {f"shared_{name}": shape for name, shape in shapes.items()} | {"gate_weight": [16, 192], "bias": [16]}
    expected |= {name: [16, *shape] for name, shape in shapes.items()}
    assert {name: list(tensor.shape) for name, tensor in state.items()} == expected
    assert state._metadata[""]["version"] == 1


def test_bad_arguments():
    model = small_model("glm4_moe")
    block = model.model.layers[-1].mlp
    with pytest.raises(TypeError, match=r"block must be the MoE block .* got Glm4MoeMLP"):
        MoELayer.from_transformers(model.model.layers[0].mlp)
    for name, value in {"quant": "w4a8", "parallel": "data", "dtype": torch.float32, "group": 2}.items():
        with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
            MoELayer.from_transformers(block, **{name: value})
    with pytest.raises(ValueError, match=r"hidden_states must have shape \[..., 192\], got \[2, 96\]"):
        MoELayer.from_transformers(block)(torch.zeros(2, 96))
    with pytest.raises(ValueError, match="hidden_act must be 'silu'"):
        MoELayer.from_transformers(last_block(hidden_act="gelu"))
    block.experts.down_proj[3, 0, 0] = 1e6
    with pytest.raises(ValueError, match=r"overflow torch\.float16"):
        MoELayer.from_transformers(block, None, dtype=torch.float16)
    with pytest.raises(ValueError, match="meta device"):
        MoELayer.from_transformers(block.to("meta"))
