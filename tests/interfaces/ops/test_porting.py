"""The calls of PyPTO's GLM-4.5 examples give their formula's result, as docs/porting.md says."""

import pytest
import torch

import pypto_moe
from support.cases import SMALL, tokens_and_shared_expert

TOKENS, EXPERTS, TOP_K = 9, 64, 8


def as_the_examples(logits, bias, kept, groups, renormalize):
    scores = logits.double().sigmoid()
    choice = (scores + bias).view(TOKENS, groups, -1)
    best = choice.amax(-1, keepdim=True)
    is_kept = (best > best.mT).sum(-1, keepdim=True) >= groups - kept
    ids = (choice * is_kept).flatten(1).argsort(descending=True)[:, :TOP_K]
    weights = scores.take_along_dim(ids, 1)
    return (weights / weights.sum(1, keepdim=True) if renormalize else weights).float(), ids.int()


@pytest.mark.parametrize("op", ["select_experts", "moe_fusion"])
@pytest.mark.parametrize(
    ("kept", "groups", "renormalize", "added"),
    [(1, 1, True, {}), (3, 8, True, {"group_score": "max"}), (3, 8, False, {"group_score": "max"})],
)
def test_the_examples_calls(op, kept, groups, renormalize, added):
    torch.manual_seed(0)
    x, *ffn = tokens_and_shared_expert(SMALL, TOKENS, "cpu")
    gate_weight, bias = torch.randn(EXPERTS, SMALL.hidden) * SMALL.hidden**-0.5, torch.rand(EXPERTS).bfloat16()
    logits = x.float() @ gate_weight.T
    routing = TOP_K, renormalize, kept, groups, bias
    routes = torch.empty(TOKENS, TOP_K), torch.empty(TOKENS, TOP_K, dtype=torch.int32)
    if op == "select_experts":
        pypto_moe.select_experts(logits, *routing, *routes, **added)
    else:
        pypto_moe.moe_fusion(gate_weight, x, *routing, *ffn, *routes, torch.empty_like(x), **added)
    torch.testing.assert_close(routes, as_the_examples(logits, bias, kept, groups, renormalize))
