"""Each family's own MoE block, with its gate, routing and shared expert."""

import pytest
from deployments import A3, ALL, DP, LOGITS, ROUTER, TP

from harness import RELEASE
from harness.checkpoints import FAMILIES, FORMATS
from harness.comparison import assert_replaces, both_ways
from harness.sweeps import sweep_except

STEPS = {"deepseek_v4_hashed": LOGITS, "deepseek_v41": LOGITS, "qwen3_moe": ROUTER, "minimax_m2": ROUTER}


@pytest.mark.parametrize("family", FAMILIES)
def test_alone(family):
    formats = FORMATS.get(family, ())
    assert_replaces(STEPS.get(family, ALL), [both_ways(family, formats, {})], family, formats)


@pytest.mark.parametrize("family", sweep_except(FAMILIES, "glm4_moe", "deepseek_v4_hashed", "qwen3_5"))
def test_with_data_and_expert_parallelism(ranks, family):
    formats, steps = FORMATS.get(family, ()), STEPS.get(family, ALL)
    assert_replaces(steps, ranks(both_ways, family, formats, DP | A3), family, formats)


@pytest.mark.parametrize("family", [family for family in FAMILIES if STEPS.get(family) == LOGITS])
def test_with_a_stock_top_k_the_shared_expert_leaves_its_stream(family):
    overlap = {"ascend": {"multistream_overlap_shared_expert": True}}
    assert_replaces(LOGITS, [both_ways(family, (), overlap)], family)


def test_a_gated_shared_expert_with_tensor_parallelism(ranks):
    formats = FORMATS["qwen3_5"]
    assert_replaces(ALL, ranks(both_ways, "qwen3_5", formats, TP), "qwen3_5", formats)


def test_a_quantised_gated_shared_expert():
    """0.23 and 0.30 leave its gate out, so there the stock answer is wrong, and we do not change it."""
    result = _, stock, ours = both_ways("qwen3_5", (), {})
    if RELEASE.startswith(("0.23", "0.30")):
        assert stock.ran - ours.ran == set(ROUTER) and "drops the gate" in ours.summary
    else:
        assert_replaces(ALL, [result], "qwen3_5")
