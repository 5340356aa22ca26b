"""`MoELayer` against the transformers blocks that it replaces."""

import copy
import inspect
import pickle

import pytest
import safetensors.torch as safetensors
import torch

from pypto_moe import MoELayer, quantize_per_channel
from pypto_moe.interfaces.layer.shard import Shard
from pypto_moe.interfaces.layer.transformers.block import TransformersBlock
from pypto_moe.interfaces.model.comparison import row_error
from pypto_moe.interfaces.runtime import dispatch
from pypto_moe.interfaces.runtime.log import warn_once
from support import checkpoints, hf_blocks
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


@pytest.mark.parametrize(
    ("family", "options", "quant"),
    [("deepseek_v4", {"layer_idx": 0, "swiglu_limit": 1.0}, "w8a8"), ("qwen3_5_moe", {}, None)],
    ids=["hash-and-limit", "gated-shared-expert"],
)
def test_newer_blocks_match(device, family, options, quant):
    block, x = hf_blocks.build(hf_blocks.named(family), **options), torch.randn(1, 5, 64).bfloat16()
    ids = [torch.randint(50, (1, 5))] if family == "deepseek_v4" else []
    result = MoELayer.from_transformers(block, quant, device=device)(*(t.to(device) for t in (x, *ids)))
    assert row_error(result, block(x.float(), *ids)) < TOLERANCES[quant]


def test_hash_routing_needs_ids_and_a_table_in_range():
    block = hf_blocks.build(hf_blocks.named("deepseek_v4"), layer_idx=0)
    layer, x = MoELayer.from_transformers(block), torch.zeros(1, 3, 64).bfloat16()
    with pytest.raises(ValueError, match="input_ids must be given"):
        layer(x)
    with pytest.raises(ValueError, match="input_ids must have shape"):
        layer(x, input_ids=torch.zeros(1, 4).long())
    block.gate.tid2eid[7, 0] = 16
    with pytest.raises(ValueError, match="tid2eid must hold values from 0 to 15, got 16"):
        MoELayer.from_transformers(block)


class WithSharedExpertKept(TransformersBlock):
    def keeps_16_bits(self, shared):
        return shared


def test_a_16_bit_shared_expert_beside_int8_routed_ones(device):
    block, x = last_block(), torch.randn(10, 192).bfloat16()
    layer = MoELayer(WithSharedExpertKept(block), "w8a8", Shard(), device=device)
    assert (layer.w2.dtype, layer.shared_w2.dtype) == (torch.int8, torch.bfloat16)
    assert row_error(layer.route(x.to(device))[2], block.shared_experts(x.float())) < TOLERANCES[None]
    assert row_error(layer(x.to(device)), block(x.float())) < TOLERANCES["w8a8"]


def test_a_block_that_holds_int8_weights_keeps_them():
    block = last_block()
    for linear in (block.shared_experts.gate_proj, block.shared_experts.up_proj, block.shared_experts.down_proj):
        weight, scale = quantize_per_channel(linear.weight.T)
        linear.weight = torch.nn.Parameter(weight.T, requires_grad=False)
        linear.register_buffer("weight_scale", scale[:, None] * 2)
        linear.register_buffer("weight_zero_point", torch.zeros_like(scale))
    layer = MoELayer.from_transformers(block)
    assert_identical((layer.shared_w2, layer.shared_w2_scale), (weight, scale * 2))
    linear.weight_zero_point += 1
    with pytest.raises(ValueError, match=r"down_proj\.weight quantised asymmetrically"):
        MoELayer.from_transformers(block)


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
    model, prompt = swapped(copy.deepcopy(original)), steady_prompt(original)
    options = {"max_new_tokens": 2, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    generated = model.to(device).generate(prompt.to(device), **options)
    expected = original(generated.sequences[:, :-1].cpu()).logits[0, -2:]
    assert generated.sequences.shape == (1, 5) and row_error(torch.cat(generated.logits), expected) < 0.05


@pytest.mark.parametrize(("family", "quant"), [("glm4_moe", "w8a8"), ("glm4_moe", None), ("qwen3_moe", "w8a8")])
def test_all_of_it_runs_on_our_kernels(family, quant):
    layer, launches = MoELayer.from_transformers(last_block(family), quant), []
    with dispatch.intercept(launches.append):
        assert layer(torch.zeros(0, 3, 192).bfloat16()).shape == (0, 3, 192)
        layer(torch.zeros(192).bfloat16())
    assert [launch.kernel.name for launch in launches] == ["decode_layer"]


def test_compiles_as_one_graph(device):
    layer, x = MoELayer.from_transformers(last_block(), device=device), torch.randn(1, 2, 192).bfloat16().to(device)
    assert_identical(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))


def test_casting_the_model_narrows_nothing():
    layer = MoELayer.from_transformers(last_block())
    before = copy.deepcopy(layer.state_dict())
    after = torch.nn.Sequential(layer).half()[0].state_dict()
    assert_identical(tuple(after.values()), tuple(before.values()))
    assert {tensor.device.type for tensor in layer.to("meta").buffers()} == {"meta"}


def test_the_state_dict_keeps_format_2():
    state = MoELayer.from_transformers(last_block()).state_dict()
    shapes = {"w13": [192, 256], "w13_scale": [256], "w2": [128, 192], "w2_scale": [192]}
    expected = {f"shared_{name}": shape for name, shape in shapes.items()} | {"gate_weight": [16, 192], "bias": [16]}
    expected |= {name: [16, *shape] for name, shape in shapes.items()} | {"share": [3]}
    assert {name: list(tensor.shape) for name, tensor in state.items()} == expected
    assert state._metadata[""]["version"] == 2 and state["share"].tolist() == [0, 1, 0]


@pytest.mark.parametrize("keep", [dict, copy.copy, lambda state: safetensors.load(safetensors.save(state))])
@pytest.mark.parametrize("other", [Shard(1, 2), Shard(0, 2, "expert"), Shard()], ids=str)
def test_the_state_of_another_share_is_refused(keep, other):
    source = TransformersBlock(last_block())
    saved, same, loading = (MoELayer(source, None, shard) for shard in (Shard(0, 2), Shard(0, 2), other))
    state, before = keep(saved.state_dict()), loading.w2.clone()
    with pytest.raises(
        ValueError, match=r"holds rank 0 of 2 under tensor .* this layer is (rank 1|.*expert|the whole)"
    ):
        loading.load_state_dict(state, strict=False)
    assert_identical(loading.w2, before)
    same.shared_w2.zero_()
    same.load_state_dict(state)
    assert_identical(same.shared_w2, saved.shared_w2)


def test_one_rank_holds_the_whole_layer_under_either_parallelism():
    saved, loading = (MoELayer.from_transformers(last_block(), parallel=kind) for kind in ("tensor", "expert"))
    assert loading.load_state_dict(saved.state_dict()) == ([], [])


def test_a_stored_int8_shared_expert_loads_into_a_16_bit_one():
    block = last_block()
    layer = MoELayer(WithSharedExpertKept(block), "w8a8", Shard())
    layer.shared_w2.zero_()
    state = MoELayer.from_transformers(block).state_dict()
    del state["share"]  # as in version 1
    layer.load_state_dict(state)
    assert row_error(layer.shared_w2, block.shared_experts.down_proj.weight.T) < 0.02


def test_a_later_format_is_refused_before_anything_is_loaded():
    model = torch.nn.ModuleDict({"mlp": MoELayer.from_transformers(last_block())})
    state = copy.deepcopy(model.state_dict())
    state._metadata["mlp"]["version"] = 3
    state["mlp.w2"].zero_()
    with pytest.raises(ValueError, match="state dict of mlp has format version 3"):
        model.load_state_dict(state, strict=False)
    assert model["mlp"].w2.any()


def test_can_be_pickled_and_printed():
    layer = MoELayer.from_transformers(last_block())
    assert repr(pickle.loads(pickle.dumps(layer))) == repr(layer)


def test_can_be_inspected_and_traced():
    layer, x = MoELayer.from_transformers(last_block()), torch.randn(2, 192).bfloat16()
    assert dict(inspect.getmembers(layer))["w2"] is layer.w2
    assert_identical(torch.jit.trace(layer, x, check_trace=False)(-x), layer(-x))


@pytest.mark.parametrize("quant", ["w8a8", None])
def test_quantising_on_load_is_logged(tmp_path, caplog, quant):
    warn_once.cache_clear()
    MoELayer.from_transformers(checkpoints.save(tmp_path), quant)
    MoELayer.from_checkpoint(tmp_path, 1, quant)
    messages = [record.message for record in caplog.records if record.name == "pypto_moe"]
    assert len(messages) == (2 if quant else 0)
    assert all("to int8. To keep 16 bits, pass quant=None" in message for message in messages)


def swapped(model):
    for layer in model.model.layers:
        if hasattr(layer.mlp, "experts"):
            layer.mlp = MoELayer.from_transformers(layer.mlp)
    return model


@pytest.mark.parametrize("was_recorded", [False, True])
def test_a_swapped_model_gives_router_logits(device, was_recorded):
    original, ids = small_model("glm4_moe"), torch.randint(64, (1, 3))
    model = original if was_recorded else copy.deepcopy(original)
    expected = original(ids, output_router_logits=True).router_logits
    logits = swapped(model.bfloat16()).to(device)(ids.to(device), output_router_logits=True).router_logits
    assert len(logits) == 1 and row_error(logits[0], expected[0]) < 0.03


def test_a_swapped_model_refuses_save_pretrained(tmp_path):
    with pytest.raises(ValueError, match="save_pretrained cannot save a model that holds a MoELayer"):
        swapped(small_model("glm4_moe")).save_pretrained(tmp_path)
    assert list(tmp_path.glob("*.safetensors*")) == []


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
    with pytest.raises(ValueError, match=r"Glm4MoeExperts has a gated activation \(GELUActivation\)"):
        MoELayer.from_transformers(last_block(hidden_act="gelu"))
    block.experts.down_proj[3, 0, 0] = 1e6
    with pytest.raises(ValueError, match=r"overflow torch\.float16"):
        MoELayer.from_transformers(block, None, dtype=torch.float16)
    with pytest.raises(ValueError, match="meta device"):
        MoELayer.from_transformers(block.to("meta"))
