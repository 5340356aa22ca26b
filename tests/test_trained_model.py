"""Generated code on a trained model's weights and activations, against transformers. `-s` shows the figures."""

import pytest
import torch

import pypto_moe
from support import granite

pytestmark = [pytest.mark.sweep, pytest.mark.emulator]

# The median and the worst row's error. W8A8 has one scale for each token, so a token with outliers loses the most.
W8A8, BF16 = (0.05, 0.15), (0.005, 0.01)


@pytest.fixture(scope="module")
def layers():
    return granite.blocks_and_inputs()


@pytest.fixture(params=[0, 11, 23], ids="layer{}".format)
def layer(request, layers, monkeypatch):
    monkeypatch.setenv("PYPTO_MOE_CPU", "emulator")
    return layers[request.param]


def assert_close(actual, expected, limits):
    errors = (actual.float() - expected).norm(dim=1) / expected.norm(dim=1)
    print(f"{len(errors)} rows, median error {errors.median():.2%}, worst {errors.max():.2%}")
    assert errors.median() <= limits[0] and errors.max() <= limits[1]


def test_moe_fusion(layer):
    """The model has no shared expert, so its first routed one plays that part."""
    block, x = layer
    w13, w2 = (pypto_moe.quantize_per_channel(w[0].T) for w in (block.experts.gate_up_proj, block.experts.down_proj))
    gate_weight = block.router.weight.bfloat16()  # as published
    weights, ids, shared = pypto_moe.moe_fusion(gate_weight, x, 8, True, 1, 1, None, *w13, *w2, scoring_func="softmax")
    _, wanted_weights, wanted_ids = block.router(x.float())
    assert torch.equal(ids.long(), wanted_ids)
    torch.testing.assert_close(weights, wanted_weights, rtol=1e-4, atol=0)
    assert_close(shared, block.experts(x.float(), torch.zeros(len(x), 1).long(), torch.ones(len(x), 1)), W8A8)


@pytest.mark.parametrize("quant", ["w8a8", "none"])
def test_fused_experts(layer, quant):
    block, x = layer
    _, weights, ids = block.router(x.float())
    w13, w2 = (w.mT.contiguous().bfloat16() for w in (block.experts.gate_up_proj, block.experts.down_proj))
    scales = {}
    if quant == "w8a8":
        (w13, scales["w13_scale"]), (w2, scales["w2_scale"]) = map(pypto_moe.quantize_per_channel, (w13, w2))
    out = pypto_moe.fused_experts(x, w13, w2, weights, ids.int(), **scales)
    assert_close(out, block(x.float()[None])[0], W8A8 if quant == "w8a8" else BF16)
