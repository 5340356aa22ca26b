"""Every op as the code that a 910 would get, against its reference. The emulator raises on any finding."""

import itertools
from dataclasses import replace

import pytest
import torch

from pypto_moe import KernelError
from pypto_moe.interfaces.cpu import host
from pypto_moe.interfaces.ops import planned_experts
from pypto_moe.interfaces.runtime import tilings
from pypto_moe.kernels.chips import ASCEND_910, ASCEND_950
from pypto_moe.kernels.tiling.classes import MatmulTiling, StripTiling
from pypto_moe.kernels.tiling.problem import BUCKETS
from pypto_moe.kernels.tiling.table import Scheduling
from pypto_moe.tools.common.names import GROUPED_MATMUL
from pypto_moe.tools.common.presets import PRESETS, find_model
from pypto_moe.tools.verify import code_rules
from pypto_moe.tools.workloads import FusedExperts, Gate, GroupedMatmul, MoeFusion, SharedExpert
from support.cases import DECODE, SMALL
from support.emulation import assert_sound
from support.models import changed, model_of
from support.options import APART, EVERY, TOGETHER
from support.shipped import TABLE, workloads_for

pytestmark = pytest.mark.emulator
sweep = pytest.mark.sweep

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
ROUTED = model_of(hidden=512, experts=8, top_k=4, intermediate=64)
RAGGED = model_of(hidden=1000, experts=37, top_k=5, intermediate=88)
GROUPED = model_of(hidden=2048, experts=4, top_k=2, intermediate=256)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize(
    "workload",
    [
        MoeFusion(RAGGED, 19, gate_dtype=BF16),
        FusedExperts(ROUTED, 3, ep=2),
        FusedExperts(changed(ROUTED, hidden=5120, experts=16, top_k=8), 35, ep=4),
        GroupedMatmul(GROUPED, 5, quant="w4a8"),
        pytest.param(GroupedMatmul(GROUPED, 6, quant="w4a8-npu"), marks=sweep),
        GroupedMatmul(changed(RAGGED, experts=5), 19),
    ],
    ids=lambda workload: f"{workload.op}-{workload.tokens}",
)
def test_each_kernel(workload):
    assert_sound(workload)


@pytest.mark.parametrize("name", [*TOGETHER, *(pytest.param(name, marks=sweep) for name in APART)])
def test_the_options_of_newer_models(name):
    assert_sound(EVERY[name], nz=False)


@sweep
@pytest.mark.parametrize("name", [name for name, workload in EVERY.items() if workload.nz_weights])
def test_those_options_with_nz_weights(name):
    assert_sound(EVERY[name])


@sweep
@pytest.mark.parametrize("tokens", [1, 19, 259])
@pytest.mark.parametrize("quant", MoeFusion.quants_for(ASCEND_950))
@pytest.mark.parametrize("model", ["glm-5", "deepseek-v4-flash", "qwen3.5-35b-a3b", "minimax-m2"])
def test_newer_models_at_full_size(model, quant, tokens):
    for form in MoeFusion(PRESETS[model], tokens, 8, gate_dtype=BF16, quant=quant).forms():
        assert_sound(form, chip=ASCEND_950 if quant == "mxfp8" else ASCEND_910)


def test_the_most_slots_on_a_950():
    """As one run of additions, this compiles for longer than a job may take."""
    assert_sound(FusedExperts(model_of(4096, 32, 32, 32), 5, quant="none"), chip=ASCEND_950)


@pytest.mark.parametrize("top_k", [pytest.param(16, marks=sweep), 17])
def test_many_slots_of_many_tokens(top_k):
    assert_sound(FusedExperts(model_of(40, 17, top_k, 32), 70, quant="none"))


def test_an_expert_mask():
    assert_sound(FusedExperts(ROUTED, 3, ep=2), expert_map=None, expert_mask=ints([0, 1, 1, 0, 1, 0, 0, 1]))


@sweep
@pytest.mark.parametrize("kind", DECODE)
@pytest.mark.parametrize("most", BUCKETS)
def test_decode_ranges(kind, most):
    """A padded block and a whole one."""
    for workload in (kind(SMALL, min(most, 1024)), kind(SMALL, most).for_verifying()):
        assert_sound(workload)


@sweep
@pytest.mark.parametrize("tokens", [3, 19])
@pytest.mark.parametrize("model", [RAGGED, model_of(77, 3, 3, 13)], ids=["ragged", "tiny"])
@pytest.mark.parametrize(
    ("kind", "dtype", "gate_dtype"),
    [
        *itertools.product([Gate], (BF16, FP16, FP32), (BF16, FP32)),
        *itertools.product([MoeFusion], (BF16, FP16), (BF16, FP16, FP32)),
    ],
)
def test_decode_types_and_remainders(kind, dtype, gate_dtype, model, tokens):
    assert_sound(kind(model, tokens, dtype=dtype, gate_dtype=gate_dtype))


@sweep
@pytest.mark.parametrize("workload", [SharedExpert(SMALL, 9), FusedExperts(ROUTED, 9), GroupedMatmul(GROUPED, 9)])
def test_row_major_weights(workload):
    assert_sound(workload, nz=False)


@sweep
@pytest.mark.parametrize("group_score", ["max", "top2_sum"])
@pytest.mark.parametrize("scoring", ["sigmoid", "softmax"])
@pytest.mark.parametrize(("groups", "members", "kept"), [(2, 3, 1), (3, 20, 2), (8, 32, 4), (40, 4, 3), (128, 8, 16)])
def test_expert_groups(groups, members, kept, scoring, group_score):
    model = model_of(64, groups * members, 3, 32, groups=groups, kept_groups=kept, scoring=scoring)
    assert_sound(MoeFusion(model, 19), group_score=group_score)


@sweep
@pytest.mark.parametrize(("chip", "problem"), [key for key in TABLE if key[0] == ASCEND_910], ids=str)
def test_shipped_tilings(chip, problem):
    assert_sound(next(workloads_for(chip, problem)).for_verifying())


@sweep
@pytest.mark.parametrize(("chip", "problem"), [key for key in TABLE if key[0] == ASCEND_950], ids=str)
def test_shipped_tilings_of_the_950_obey_the_rules(chip, problem):
    (launch,) = next(workloads_for(chip, problem)).launches(chip)
    assert code_rules.violations(host.generate(launch, chip), launch) == []


@sweep
@pytest.mark.parametrize("tokens", [3, 35])
@pytest.mark.parametrize(("activation", "dtype"), [("swiglu", BF16), ("gelu", FP16)])
@pytest.mark.parametrize("quant", FusedExperts.quants)
def test_routed_types(quant, activation, dtype, tokens):
    assert_sound(FusedExperts(changed(ROUTED, activation=activation), tokens, dtype=dtype, ep=2, quant=quant))


@sweep
@pytest.mark.parametrize(("tokens", "quant", "dtype"), [(2, "fp8", FP16), (19, "w8a16", BF16)])
def test_weights_that_are_widened_in_strips_and_batches(monkeypatch, tokens, quant, dtype):
    """`w13` takes a whole strip and a partial one, and there is room for two experts."""
    monkeypatch.setattr(planned_experts, "WIDE_BYTES", 24 << 20)
    workload = FusedExperts(model_of(2075, 10, 3, 803), tokens, dtype=dtype, ep=2, quant=quant)
    assert len(workload.launches()[-1].tensors["w13_wide"]) == 2 * 2075
    assert_sound(workload)


@sweep
@pytest.mark.parametrize("table", ["none", "expert_map", "expert_mask"])
@pytest.mark.parametrize("counts", [(1, 4), (5, 32, 256), (257, 1024), (1025, 2048, 2051)], ids=str)
def test_routed_ranges(counts, table):
    mask = {"expert_map": None, "expert_mask": ints([1, 0, 0, 1, 1, 0, 1, 0])} if table == "expert_mask" else {}
    for tokens in counts:
        assert_sound(FusedExperts(ROUTED, tokens, ep=1 if table == "none" else 2), **mask)


@sweep
@pytest.mark.parametrize("tokens", [3, 100])
def test_routing_that_is_skewed_or_out_of_range(tokens):
    workload = FusedExperts(ROUTED, tokens, ep=2)
    for ids in ([2, 2, 2, 2], [5, 6, 7, -1]):
        assert_sound(workload, topk_ids=ints([ids] * tokens))
    valid = {"topk_ids": ints([[-1, 1, -1, -1]] * tokens)}
    assert_sound(workload, valid=valid, topk_ids=ints([[-5, 1, 8, 2**31 - 1]] * tokens))


@sweep
@pytest.mark.parametrize(
    "model",
    [RAGGED, model_of(77, 3, 1, 13), model_of(64, 300, 32, 32)]
    + [model_of(hidden, 10, top_k, 32) for hidden, top_k in ((2048, 8), (4096, 6), (6144, 9), (7168, 8), (16384, 2))],
    ids=lambda model: f"H{model.hidden}-E{model.experts}-K{model.top_k}",
)
def test_routed_shapes(model):
    for tokens in (2, 35):
        assert_sound(FusedExperts(model, tokens))


@sweep
@pytest.mark.parametrize("tokens", [2, 35, 259])
def test_routed_experts_of_glm(tokens):
    assert_sound(FusedExperts(PRESETS["glm-4.5"], tokens, ep=8))


@sweep
@pytest.mark.parametrize(("quant", "k_groups"), [("w8a8", 1), ("w4a8", 1), ("w4a8", 2), ("w4a8-npu", 2)])
def test_group_shapes(quant, k_groups):
    workload = GroupedMatmul(GROUPED, 100, quant=quant, k_groups=k_groups)
    for counts in ([50, 50, 50, 50], [0, 200, 0, 0], [1, 97, 33, 65], [0, 0, 0, 0], [0, 0, 199, 1]):
        assert_sound(workload, group_list=torch.tensor(counts))
    assert_sound(workload, group_list=torch.tensor([3, 3, 120, 200]), group_list_type=0)
    assert_sound(replace(workload, tokens=300))


def test_a_late_token_with_several_rounds_of_rows():
    assert_sound(GroupedMatmul(changed(RAGGED, experts=5), 19), row_index=torch.arange(95).clamp(max=18))


@sweep
@pytest.mark.parametrize(
    "changes",
    [
        {"shared_input": torch.ones(3, 2048), "shared_input_offset": 4, "shared_input_weight": -0.25},
        {"shared_input": None, "pertoken_scale": None, "row_index": ints([3] * 19 + [9])},
        {"shared_input": None, "scale": None, "logit": None, "row_index": None, "output_bs": 0},
    ],
    ids=lambda changes: "+".join(changes),
)
def test_grouped_options(changes):
    assert_sound(GroupedMatmul(GROUPED, 10), **changes)


@sweep
@pytest.mark.parametrize("quant", GroupedMatmul.quants)
def test_the_benchmarks_grouped_matmul(quant):
    assert_sound(GroupedMatmul(find_model(GROUPED_MATMUL), 72, quant=quant))


@sweep
@pytest.mark.parametrize("quant", ["w4a8", "w4a8-npu"])
def test_int4_of_odd_sizes(quant):
    assert_sound(GroupedMatmul(changed(RAGGED, experts=5), 19, quant=quant, k_groups=2))


@sweep
def test_rows_of_one_token_in_several_chunks_and_rounds():
    workload = GroupedMatmul(model_of(64, 4, 2, 32), 4200)
    assert_sound(workload)
    tokens = torch.randint(0, 300, (8400,), generator=torch.Generator().manual_seed(0)) ** 2 // 22
    assert_sound(workload, row_index=tokens)


@sweep
def test_rows_outside_the_output_are_dropped():
    workload = GroupedMatmul(GROUPED, 10)
    a = workload.arguments()
    wild = torch.cat([torch.tensor([-1, 10, 10**9]), a["row_index"][3:]])
    assert_sound(workload, valid={"logit": a["logit"] * (torch.arange(20) > 2)}, row_index=wild)


def router_in_strips(tokens, strips):
    workload = MoeFusion(changed(PRESETS["qwen3-30b-a3b"], hidden=256), tokens, gate_dtype=BF16)
    (launch,) = workload.launches()
    tiling = StripTiling(16, 4, MatmulTiling(16, 32, 256), 16, strips)
    return workload, tilings.on_trial(ASCEND_910, launch.problem, tiling, Scheduling())


def test_strips_over_several_blocks():
    """No rule gives such a tiling, but a user's table can."""
    workload, tiled = router_in_strips(41, 4)
    with tiled:
        assert_sound(workload)


def test_strips_that_would_leave_experts_out_are_refused():
    workload, tiled = router_in_strips(1, 3)
    with tiled, pytest.raises(KernelError, match="strips need a multiple of 16 experts each"):
        assert_sound(workload)
