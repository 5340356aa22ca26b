"""Generated code on a trained model's weights and activations, against transformers. `-s` shows the figures."""

import contextlib

import pytest
import torch

import pypto_moe
from pypto_moe.interfaces.model.comparison import row_errors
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


def test_a_widened_shared_expert_is_closer_to_fp32_than_w8a8(layer):
    block, x = layer
    w13, w2 = (pypto_moe.quantize_per_channel(w[0].T) for w in (block.experts.gate_up_proj, block.experts.down_proj))
    exact = block.experts(x.float(), torch.zeros(len(x), 1).long(), torch.ones(len(x), 1))
    forms = (*w13, *w2), (pypto_moe.dequantize(*w13), None, pypto_moe.dequantize(*w2), None)
    narrow, wide = (row_errors(pypto_moe.ffn_shared_expert_quant(x, *weights), exact) for weights in forms)
    print(f"widened: median {wide.median():.2%}, worst {wide.max():.2%}")
    assert wide.median() < narrow.median() and wide.max() < narrow.max()


def test_what_mxfp8_costs(layer):
    """By the reference, since only a later PyPTO has the kernel. test_mxfp8.py holds the kernel to it."""
    block, x = layer
    weights = block.experts.gate_up_proj[0].T, block.experts.down_proj[0].T
    exact = block.experts(x.float(), torch.zeros(len(x), 1).long(), torch.ones(len(x), 1))
    for quantize in (pypto_moe.quantize_per_channel, pypto_moe.quantize_mx):
        result = pypto_moe.reference.ffn_shared_expert_quant(x, *quantize(weights[0]), *quantize(weights[1]))
        errors = (result.float() - exact).norm(dim=1) / exact.norm(dim=1)
        print(f"{quantize.__name__}: median {errors.median():.2%}, worst {errors.max():.2%}")
        assert errors.max() < 0.2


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


@pytest.fixture(scope="module")
def text():
    """Token ids, and what the fp32 model and transformers' own bf16 one predict after each."""
    ids = granite.tokens(granite.PROSE)[:, :512]
    in_fp32, in_bf16 = (predictions(granite.load(dtype), ids) for dtype in (torch.float32, torch.bfloat16))
    report("transformers in fp32", in_fp32, in_fp32, ids)
    report("transformers in bf16", in_bf16, in_fp32, ids)
    return ids, in_fp32


def predictions(model, ids):
    return model(ids).logits[0].float().log_softmax(-1)


def report(name, actual, expected, ids):
    """Returns the share of equal next tokens, and the mean KL divergence."""
    agreement = (actual.argmax(-1) == expected.argmax(-1)).float().mean()
    divergence = torch.nn.functional.kl_div(actual, expected, reduction="batchmean", log_target=True)
    perplexity = torch.nn.functional.nll_loss(actual[:-1], ids[0, 1:]).exp()
    print(f"\n{name}: {agreement:.1%} of {len(actual)} tokens agree, KL {divergence:.4f}, perplexity {perplexity:.2f}")
    return agreement, divergence


@pytest.mark.parametrize(
    ("way", "least_agreement", "most_divergence"), [("hook", 0.93, 0.02), ("16 bits", 0.93, 0.02), ("w8a8", 0.85, 0.1)]
)
def test_next_tokens_with_every_layer_on_our_kernels(text, monkeypatch, way, least_agreement, most_divergence):
    monkeypatch.setenv("PYPTO_MOE_CPU", "emulator")
    ids, expected = text
    if way == "hook":
        pypto_moe.register_transformers()
        model = granite.load(torch.bfloat16, experts_implementation="pypto_moe")
    else:
        model, quant = granite.load(torch.bfloat16), "w8a8" if way == "w8a8" else None
        for layer in model.model.layers:
            layer.block_sparse_moe = pypto_moe.MoELayer.from_transformers(layer.block_sparse_moe, quant)
    agreement, divergence = report(way, predictions(model, ids), expected, ids)
    assert agreement >= least_agreement and divergence <= most_divergence
