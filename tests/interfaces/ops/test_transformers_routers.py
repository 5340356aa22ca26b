"""Routing against the models' own code."""

import pytest
import torch

import pypto_moe
from support.cases import tokens_and_shared_expert
from support.hf_models import FAMILIES, small_model
from support.models import model_of


def dense(weights, ids):
    return torch.zeros(len(ids), 16).scatter(1, ids.cpu().long(), weights.cpu().float())


@pytest.mark.parametrize("renormalize", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_same_experts_and_weights(device, family, renormalize):
    model = small_model(family, norm_topk_prob=renormalize)
    block, config = model.model.layers[-1].mlp, model.config
    x, *ffn = tokens_and_shared_expert(model_of(config.hidden_size, 16, 4, 32), 40, device)

    handed_to_experts = []
    block.experts.register_forward_pre_hook(lambda _, args: handed_to_experts.extend(args))
    block(x.cpu().float()[None])
    expected = dense(handed_to_experts[2], handed_to_experts[1])

    bias = getattr(block.gate, "e_score_correction_bias", None)
    groups = getattr(config, "topk_group", None), getattr(config, "n_group", None)
    routing = 4, renormalize, *groups, None if bias is None else bias.to(device)
    keywords = {
        "scoring_func": "softmax" if family == "qwen3_moe" else "sigmoid",
        "routed_scaling_factor": getattr(config, "routed_scaling_factor", 1.0),
    }
    weight = block.gate.weight.to(device)
    torch.testing.assert_close(
        dense(*pypto_moe.select_experts(pypto_moe.gate(x, weight), *routing, **keywords)), expected
    )
    torch.testing.assert_close(dense(*pypto_moe.moe_fusion(weight, x, *routing, *ffn, **keywords)[:2]), expected)
