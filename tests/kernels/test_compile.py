"""The kernels through all compiler passes, the pass verifier and the chip rules."""

import random

import pytest
import torch

from pypto_moe.interfaces.cpu import host
from pypto_moe.kernels.chips import ASCEND_910, ASCEND_950
from pypto_moe.kernels.tiling.space import build_tiling
from pypto_moe.tools.common.names import TP_SIZES
from pypto_moe.tools.common.presets import PRESETS
from pypto_moe.tools.verify import verification
from pypto_moe.tools.verify.variants import variants
from pypto_moe.tools.workloads import WORKLOADS, FusedExperts, GroupedMatmul, MoeFusion
from support.cases import SMALL, assert_matches_reference
from support.models import changed, model_of
from support.options import EVERY

FEW = model_of(256, 4, 2, 128)
SLOW_TO_VERIFY = [
    FusedExperts(changed(FEW, activation="gelu"), 35, quant="w8a16"),
    GroupedMatmul(changed(FEW, intermediate=256), 5, quant="w4a8", k_groups=2),
    GroupedMatmul(changed(FEW, intermediate=256), 5, quant="w4a8-npu", k_groups=2),
    GroupedMatmul(FEW, 289),
]


def assert_compiles(workload, chip=ASCEND_910):
    for launch in workload.launches(chip):
        assert host.compile_fully(launch, chip).errors == []


@pytest.mark.parametrize("kind", WORKLOADS.values())
def test_each_kernel_verifies(kind):
    assert verification.on_host(kind(SMALL, 19).for_verifying(), ASCEND_910).failures == []


@pytest.mark.parametrize(
    ("workload", "chip"),
    [
        (MoeFusion(PRESETS["glm-4.5"], 7, 8), ASCEND_950),
        (MoeFusion(PRESETS["glm-4.5-air"], 3, 16, torch.float16, torch.bfloat16), ASCEND_910),
        (MoeFusion(PRESETS["deepseek-v3"], 35, 8), ASCEND_910),
        (MoeFusion(model_of(1000, 37, 5, 52, scoring="softmax"), 130), ASCEND_910),
        (FusedExperts(FEW, 2, ep=2, quant="fp8-smooth"), ASCEND_910),
        (FusedExperts(FEW, 2, quant="fp8"), ASCEND_950),
        (FusedExperts(FEW, 7), ASCEND_950),
        *(pytest.param(workload, ASCEND_910, marks=pytest.mark.sweep) for workload in SLOW_TO_VERIFY),
    ],
)
def test_unusual_variants_verify(workload, chip):
    assert verification.on_host(workload, chip).failures == []


def test_gathers_compile_for_the_950():
    assert_compiles(FusedExperts(model_of(4096, 32, 5, 512), 7, quant="fp8"), ASCEND_950)


@pytest.mark.sweep
def test_the_largest_shape_compiles():
    assert_compiles(MoeFusion(model_of(16384, 1024, 16, 16384, groups=128, kept_groups=16), 4))


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(30))
def test_any_tiling_of_the_search_space_verifies(seed):
    chance = random.Random(seed)
    workload = MoeFusion(chance.choice(list(PRESETS.values())), chance.choice([1, 3, 13, 50, 130]), 8)
    (launch,) = workload.launches()
    tiling = build_tiling(ASCEND_910, launch.problem, lambda name, options, preferred: chance.choice(options))
    assert verification.on_host(workload, ASCEND_910, tilings={launch.problem: tiling}).failures == []


@pytest.mark.sweep
@pytest.mark.parametrize("tp", TP_SIZES)
@pytest.mark.parametrize("model", PRESETS)
def test_every_token_range_compiles(model, tp):
    for variant in variants(["moe_fusion"], [model], [tp], None, False, ASCEND_910):
        assert_compiles(variant.workload)


def test_sorted_experts_pass_every_checkpoint_when_no_gather_is_shared(monkeypatch):
    monkeypatch.setattr(
        host, "_checkpoints", lambda trace, chip: ["InferDynShape", "InferParamIndex", "CodegenPreproc"]
    )
    workload = FusedExperts(FEW, 9)
    program = host.generate(workload.launches()[-1])
    gathering = {number for number, leaf in program.leaves.items() if "tgather" in leaf.source.lower()}
    tasks = [task.leaf for root in program.roots for task in root.tasks if task.leaf in gathering]
    assert program.kernel == "experts_sorted" and len(tasks) == len(gathering) > 0
    assert verification.on_host(workload, ASCEND_910).failures == []


ROUTED_SHAPES = [*PRESETS.values()] + [
    model_of(hidden, experts + 2, top_k + 2, intermediate)  # two shared experts as extra slots
    for hidden in (4096, 6144, 8192)
    for intermediate in (512, 1024, 1280)
    for experts, top_k in ((32, 5), (128, 6))
]


@pytest.mark.sweep
@pytest.mark.parametrize("model", ROUTED_SHAPES, ids=str)
def test_routed_shapes_compile(model):
    ranks = 8 if model is PRESETS["kimi-k3"] else 1  # its experts take 59 GB
    for tokens in FusedExperts.token_ranges:
        assert_compiles(FusedExperts(model, tokens, ep=ranks))


@pytest.mark.sweep
@pytest.mark.parametrize("tokens", [7, 128, 256])
@pytest.mark.parametrize("model", ROUTED_SHAPES, ids=str)
def test_routed_shapes_match_the_reference(model, tokens):
    """With three of the experts on this rank, which fits the interpreter's memory."""
    assert_matches_reference(FusedExperts(changed(model, experts=24, groups=1, kept_groups=1), tokens, ep=8), "cpu")


@pytest.mark.sweep
@pytest.mark.parametrize("chip", [ASCEND_910, ASCEND_950])
@pytest.mark.parametrize("quant", FusedExperts.quants)
def test_routed_types_compile_at_full_size(quant, chip):
    assert_compiles(FusedExperts(model_of(4096, 32, 5, 512), 7, quant=quant), chip)


@pytest.mark.sweep
@pytest.mark.parametrize("chip", [ASCEND_910, ASCEND_950], ids=str)
@pytest.mark.parametrize("name", EVERY)
def test_the_options_of_newer_models_verify(name, chip):
    assert verification.on_host(EVERY[name], chip).failures == []


@pytest.mark.sweep
@pytest.mark.parametrize("chip", [ASCEND_910, ASCEND_950], ids=str)
@pytest.mark.parametrize("quant", GroupedMatmul.quants)
def test_each_grouped_matmul_verifies(quant, chip):
    assert verification.on_host(GroupedMatmul(model_of(1024, 4, 2, 256), 50, quant=quant), chip).failures == []


@pytest.mark.sweep
@pytest.mark.parametrize(
    "workload",
    [
        *(GroupedMatmul(PRESETS["deepseek-v3"], 72, ep=32, quant=quant) for quant in GroupedMatmul.quants),
        FusedExperts(PRESETS["minimax-m2"], 2, ep=8, quant="fp8"),
        FusedExperts(PRESETS["deepseek-v3"], 2048, ep=8, quant="fp8-smooth"),
        FusedExperts(PRESETS["glm-4.5"], 2048, ep=8, quant="w8a16"),
    ],
    ids=lambda workload: f"{workload.op}-{workload.quant}",
)
def test_the_workspace_of_the_largest_presets(workload):
    launch = workload.launches()[-1]
    widened = sum(tensor.nbytes for name, tensor in launch.having().items() if name.endswith("_wide"))
    assert host.compile_fully(launch).workspace_bytes + widened <= 512e6
