"""The kernels through all compiler passes, the pass verifier and the chip rules."""

import random

import pytest
import torch

from pypto_moe.interfaces.model_config import MoEConfig
from pypto_moe.interfaces.runtime import cpu
from pypto_moe.kernels.tiling.space import build_tiling
from pypto_moe.tools import verification
from pypto_moe.tools.commands.verify import variants
from pypto_moe.tools.presets import PRESETS, TP_SIZES
from pypto_moe.tools.workloads import WORKLOADS, MoeFusion
from support.cases import SMALL


def assert_compiles(workload, soc="910"):
    for launch in workload.launches(soc):
        assert cpu.compile_fully(launch, soc).errors == []


@pytest.mark.parametrize("kind", WORKLOADS.values())
def test_each_kernel_verifies(kind):
    assert verification.on_host(kind(SMALL, 19), "910").failures == []


@pytest.mark.parametrize(
    ("workload", "soc"),
    [
        (MoeFusion(PRESETS["glm-4.5"], 7, 8), "950"),
        (MoeFusion(PRESETS["glm-4.5-air"], 3, 16, torch.float16, torch.bfloat16), "910"),
        (MoeFusion(PRESETS["deepseek-v3"], 35, 8), "910"),
        (MoeFusion(MoEConfig(1000, 37, 5, 52, scoring="softmax"), 130), "910"),
    ],
)
def test_unusual_variants_verify(workload, soc):
    assert verification.on_host(workload, soc).failures == []


@pytest.mark.sweep
def test_the_largest_shape_compiles():
    assert_compiles(MoeFusion(MoEConfig(16384, 1024, 16, 16384, groups=128, kept_groups=16), 4))


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(30))
def test_any_tiling_of_the_search_space_verifies(seed):
    chance = random.Random(seed)
    workload = MoeFusion(chance.choice(list(PRESETS.values())), chance.choice([1, 3, 13, 50, 130]), 8)
    (launch,) = workload.launches()
    tiling = build_tiling(launch.problem, lambda name, options, preferred: chance.choice(options))
    assert verification.on_host(workload, "910", tilings={launch.problem: tiling}).failures == []


@pytest.mark.sweep
@pytest.mark.parametrize("tp", TP_SIZES)
@pytest.mark.parametrize("model", PRESETS)
def test_every_token_range_compiles(model, tp):
    for variant in variants(["moe_fusion"], [model], [tp], None, False, "910"):
        assert_compiles(variant.workload)
