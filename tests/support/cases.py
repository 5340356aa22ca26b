"""Small models and helpers that many tests use."""

import torch

from pypto_moe.kernels.catalog import WEIGHT
from pypto_moe.tools.workloads import Gate, MoeFusion, SelectExperts, SharedExpert, accuracy
from support.launches import launch_of
from support.models import model_of

SMALL = model_of(hidden=256, experts=32, top_k=4, intermediate=96, groups=4, kept_groups=2, factor=2.5)
DECODE = [Gate, SelectExperts, SharedExpert, MoeFusion]


def poisoned_outputs(workload, device):
    """Output arguments that show any element that a kernel leaves unwritten."""
    tokens, model = workload.tokens, workload.model
    topk = {
        "topk_weights": torch.full((tokens, model.top_k), torch.nan, device=device),
        "topk_ids": torch.full((tokens, model.top_k), -7, dtype=torch.int32, device=device),
    }
    ffn = {"ffn_res": torch.full((tokens, model.hidden), torch.nan, dtype=workload.dtype, device=device)}
    logits = {"router_logits_out": torch.full((tokens, model.experts), torch.nan, device=device)}
    fused = topk | ffn if model.shared_experts else topk
    outputs = {"gate": logits, "select_experts": topk, "ffn_shared_expert_quant": ffn, "moe_fusion": fused}
    return outputs.get(workload.op, {})


def tokens_and_shared_expert(model, tokens, device):
    """Hidden states, then the four tensors that `moe_fusion` takes by position."""
    workload = SharedExpert(model, tokens)
    arguments = workload.to_device(workload.arguments(), device)
    return [arguments[name] for name in ("hidden_states", "w13", "w13_scale", "w2", "w2_scale")]


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def assert_accurate(result):
    assert result and not accuracy.failures(result)


def assert_matches_reference(workload, device, nz=True, **changes):
    arguments = workload.arguments() | changes
    outputs = poisoned_outputs(workload, device)
    result = workload.call(workload.to_device(arguments, device, nz) | outputs)
    assert all(returned is given for returned, given in zip(as_tuple(result), outputs.values(), strict=False))
    assert_accurate(workload.check(arguments, result))


def assert_identical(actual, expected):
    for got, wanted in zip(as_tuple(actual), as_tuple(expected), strict=True):
        torch.testing.assert_close(got, wanted, rtol=0, atol=0, check_device=False)


def faulty_launch(fault, x=None, out_shape=None):
    x = torch.randn(32, 64) if x is None else x
    return launch_of(
        "support.faulty_kernels:faulty", {"x": x, "out": torch.zeros(out_shape or x.shape)}, {"x": WEIGHT}, fault=fault
    )
