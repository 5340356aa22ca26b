"""`MoELayer` calls `moe_layer` only where that gives what the separate ops do."""

from dataclasses import replace

import pytest
import torch

from pypto_moe import MoELayer
from pypto_moe.interfaces.layer import module
from pypto_moe.interfaces.layer.shard import Shard
from pypto_moe.interfaces.layer.transformers.block import TransformersBlock
from pypto_moe.interfaces.runtime import dispatch
from support.hf_models import small_model

pytestmark = [pytest.mark.any_pypto, pytest.mark.quick]


def block_of(family="glm4_moe"):
    return small_model(family).model.layers[-1].mlp


@pytest.fixture
def is_one_call(monkeypatch):
    op = module.moe_layer

    def check(layer, dtype=torch.bfloat16):
        calls, reductions = [], []
        monkeypatch.setattr(module, "moe_layer", lambda *a, **k: calls.append(a) or op(*a, **k))
        monkeypatch.setattr(module.dist, "all_reduce", lambda out, group: reductions.append(out))
        with dispatch.intercept(lambda launch: None):
            layer(torch.zeros(3, 192, dtype=dtype))
        assert len(reductions) == (layer.shard.ranks > 1)
        return bool(calls)

    return check


@pytest.mark.parametrize(
    ("family", "shard", "expected"),
    [
        ("glm4_moe", Shard(0, 2, "expert"), False),
        ("glm4_moe", Shard(0, 2, "tensor"), True),
        ("glm4_moe", Shard(0, 1, "expert"), True),
        ("qwen3_moe", Shard(0, 2, "expert"), True),
    ],
)
def test_not_when_each_rank_holds_the_whole_shared_expert(is_one_call, family, shard, expected):
    assert is_one_call(MoELayer(TransformersBlock(block_of(family)), "w8a8", shard)) == expected


def test_not_when_logits_are_wanted(is_one_call):
    layer = MoELayer.from_transformers(block_of())
    with layer.gate.register_forward_hook(lambda *_: None):
        assert not is_one_call(layer)
    assert is_one_call(layer)
    layer._result_ranks = 2, 2
    assert not is_one_call(layer)


@pytest.mark.parametrize(
    ("quant", "kept", "dtype", "expected"),
    [
        ("w8a8", None, torch.float32, False),
        ("w8a8", None, torch.float16, True),
        ("w8a8", "shared", torch.float16, False),
        ("w8a8", "routed", torch.float16, False),
        ("w8a8", "shared", torch.bfloat16, True),
        (None, None, torch.float16, False),
        (None, None, torch.bfloat16, True),
    ],
)
def test_not_when_the_input_must_be_rounded(is_one_call, quant, kept, dtype, expected):
    class Source(TransformersBlock):
        def keeps_16_bits(self, shared):
            return kept == ("shared" if shared else "routed")

    assert is_one_call(MoELayer(Source(block_of()), quant, Shard()), dtype) == expected


@pytest.mark.parametrize(("family", "expected"), [("glm4_moe", False), ("qwen3_moe", True)])
def test_not_when_a_shared_expert_has_another_activation(is_one_call, family, expected):
    layer = MoELayer.from_transformers(block_of(family))
    assert is_one_call(layer)
    layer.config = replace(layer.config, activation=replace(layer.config.activation, swiglu_limit=7.0))
    assert is_one_call(layer) == expected
