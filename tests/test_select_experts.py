"""`select_experts` on an NPU, against `npu_moe_gating_top_k` and the reference."""

import pytest
import torch

import pypto_moe
from pypto_moe import reference
from support.golden import assert_same_routes


@pytest.mark.soc("910", "950")
@pytest.mark.parametrize(
    ("num_tokens", "num_experts", "groups", "kept_groups"),
    [pytest.param(35, 160, 1, 1, id="glm-4.5"), pytest.param(7, 256, 8, 4, id="deepseek-v3")],
)
def test_sigmoid_scores_with_a_bias(torch_npu, chip_device, num_tokens, num_experts, groups, kept_groups):
    logits = torch.randn(num_tokens, num_experts).to(chip_device)
    bias = (0.1 * torch.randn(num_experts)).bfloat16().to(chip_device)
    routing = {
        "top_k": 8,
        "renormalize": True,
        "topk_group": kept_groups,
        "num_expert_group": groups,
        "routed_scaling_factor": 2.5,
    }

    weights, ids = pypto_moe.select_experts(logits, e_score_correction_bias=bias, **routing)

    golden_weights, golden_ids, _ = torch_npu.npu_moe_gating_top_k(
        logits,
        k=8,
        bias=bias.float(),  # it must have the type of the logits
        k_group=kept_groups,
        group_count=groups,
        group_select_mode=1,  # a group's score is the sum of its two best
        norm_type=1,  # sigmoid, which this op always renormalises
        routed_scaling_factor=2.5,
    )
    expected = reference.select_experts(logits.cpu(), e_score_correction_bias=bias.cpu(), **routing)

    assert_same_routes((weights, ids), (golden_weights, golden_ids), logits, bias, routing)
    assert_same_routes((weights, ids), expected, logits, bias, routing)


@pytest.mark.soc("910", "950")
@pytest.mark.parametrize(("num_tokens", "num_experts"), [pytest.param(19, 128, id="qwen3-30b-a3b")])
def test_softmax_scores(torch_npu, chip_device, num_tokens, num_experts):
    logits = torch.randn(num_tokens, num_experts).to(chip_device)
    routing = {"top_k": 8, "renormalize": True, "scoring_func": "softmax"}

    weights, ids = pypto_moe.select_experts(logits, **routing)

    golden_weights, golden_ids, _ = torch_npu.npu_moe_gating_top_k(logits, k=8, norm_type=0)
    golden_weights = golden_weights / golden_weights.sum(dim=-1, keepdim=True)  # it does not renormalise a softmax
    expected = reference.select_experts(logits.cpu(), **routing)

    assert_same_routes((weights, ids), (golden_weights, golden_ids), logits, None, routing)
    assert_same_routes((weights, ids), expected, logits, None, routing)
