"""Shapes that PyPTO has miscompiled, as generated code. The interpreter is right on all of them."""

import pytest
import torch

import pypto_moe
from pypto_moe.kernels.chips import ASCEND_910, ASCEND_950
from pypto_moe.tools.workloads import FusedExperts, GroupedMatmul, MoeFusion, SelectExperts, SharedExpert
from support.emulation import as_generated_code, assert_sound
from support.models import changed, model_of

pytestmark = pytest.mark.emulator

PLAIN = model_of(hidden=64, experts=16, top_k=2, intermediate=32, has_bias=False)


def test_a_single_renormalised_weight_is_the_scaling_factor():
    with as_generated_code():
        weights, _ = pypto_moe.select_experts(torch.randn(7, 16), 1, True, routed_scaling_factor=2.5)
    assert weights.tolist() == [[2.5]] * 7


CASES = {
    "groups of one": SelectExperts(changed(PLAIN, groups=16, kept_groups=4), 7),
    "128 groups of one": SelectExperts(changed(PLAIN, experts=128, groups=128, kept_groups=4), 300),
    "128 groups of two": SelectExperts(changed(PLAIN, experts=256, groups=128, kept_groups=4), 300),
    "logits in parts, over several blocks": MoeFusion(
        changed(PLAIN, experts=1024, groups=64, kept_groups=32), 130, gate_dtype=torch.bfloat16, gives_logits=True
    ),
    "one expert": SelectExperts(changed(PLAIN, experts=1, top_k=1, scoring="softmax"), 7),
    "a table of one column": SelectExperts(changed(PLAIN, top_k=1, hash_vocabulary=37), 7, index_dtype=torch.int32),
    "an FFN of one column": SharedExpert(changed(PLAIN, hidden=1, intermediate=1), 19),
    "a last tile of one column": MoeFusion(changed(PLAIN, hidden=33), 2),
    "a gated shared expert with empty tiles": MoeFusion(changed(PLAIN, gated_shared=True), 5),
}


@pytest.mark.parametrize("name", CASES)
def test_as_the_reference(name):
    assert_sound(CASES[name])


@pytest.mark.parametrize("entries", [513, 2048])
def test_a_long_expert_mask(entries):
    mask = torch.zeros(entries, dtype=torch.int32)
    mask[[3, 511, entries - 1]] = 1
    ids = torch.tensor([[entries - 1, 3], [511, 4]], dtype=torch.int32)
    assert_sound(FusedExperts(changed(PLAIN, experts=3), 2), expert_mask=mask, topk_ids=ids)


@pytest.mark.sweep
def test_the_most_groups_of_a_grouped_matmul():
    assert_sound(GroupedMatmul(changed(PLAIN, experts=1024), 300))


@pytest.mark.parametrize("chip", [ASCEND_910, pytest.param(ASCEND_950, marks=pytest.mark.sweep)], ids=str)
def test_an_nz_gate_that_is_split_along_its_inner_axis(chip):
    workload = MoeFusion(changed(PLAIN, hidden=5136, experts=48), 19, gate_dtype=torch.bfloat16)
    assert workload.launches(chip)[0].tiling.gate.splits > 1
    assert_sound(workload, nz=("gate_weight", "w13", "w2"), chip=chip)
