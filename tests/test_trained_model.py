"""Generated code on a trained model's weights and activations, against transformers. `-s` shows the figures."""

import contextlib

import pytest
import torch

import pypto_moe
from pypto_moe.tools.workloads import accuracy
from support import granite

pytestmark = [pytest.mark.sweep, pytest.mark.emulator]


class W8A8(torch.overrides.TorchFunctionMode):
    """Inside, each linear layer rounds its weight by output channel, and its input by token, to 8 bits."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is not torch.nn.functional.linear:
            return function(*args, **kwargs or {})
        steps = [operand.abs().amax(-1, keepdim=True) / 127 for operand in args]
        return function(*((operand / step).round() * step for operand, step in zip(args, steps, strict=True)))


@pytest.fixture(scope="module")
def layers():
    return granite.blocks_and_inputs()


@pytest.fixture(params=[0, 11, 23], ids="layer{}".format)
def layer(request, layers, monkeypatch):
    monkeypatch.setenv("PYPTO_MOE_CPU", "emulator")
    return layers[request.param]


def assert_close(actual, experts, quant="w8a8"):
    """`experts` computes with transformers. We must match it at the same precision, and report the cost of that."""

    def errors(expected):
        return (actual.float() - expected).norm(dim=1) / expected.norm(dim=1)

    with W8A8() if quant == "w8a8" else contextlib.nullcontext():
        alike = errors(experts())
    cost = errors(experts())
    print(
        f"{len(cost)} rows: {alike.max():.2%} at worst. From fp32: median {cost.median():.2%}, worst {cost.max():.2%}"
    )
    assert alike.max() <= accuracy.FFN_TOLERANCE


def test_moe_fusion(layer):
    """The model has no shared expert, so its first routed one plays that part."""
    block, x = layer
    w13, w2 = (pypto_moe.quantize_per_channel(w[0].T) for w in (block.experts.gate_up_proj, block.experts.down_proj))
    gate_weight = block.router.weight.bfloat16()  # as published
    weights, ids, shared = pypto_moe.moe_fusion(gate_weight, x, 8, True, 1, 1, None, *w13, *w2, scoring_func="softmax")
    _, wanted_weights, wanted_ids = block.router(x.float())
    assert torch.equal(ids.long(), wanted_ids)
    torch.testing.assert_close(weights, wanted_weights, rtol=1e-4, atol=0)
    assert_close(shared, lambda: block.experts(x.float(), torch.zeros(len(x), 1).long(), torch.ones(len(x), 1)))


@pytest.mark.parametrize("quant", ["w8a8", "none"])
def test_fused_experts(layer, quant):
    block, x = layer
    _, weights, ids = block.router(x.float())
    w13, w2 = (w.mT.contiguous().bfloat16() for w in (block.experts.gate_up_proj, block.experts.down_proj))
    scales = {}
    if quant == "w8a8":
        (w13, scales["w13_scale"]), (w2, scales["w2_scale"]) = map(pypto_moe.quantize_per_channel, (w13, w2))
    out = pypto_moe.fused_experts(x, w13, w2, weights, ids.int(), **scales)
    assert_close(out, lambda: block.experts(x.float(), ids, weights), quant)
