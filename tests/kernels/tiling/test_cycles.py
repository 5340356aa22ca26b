"""Modelled cycles must not get worse. They repeat exactly, so nothing here is timed.

Each PyPTO schedules in its own way, so a bound in cycles names those that it holds for.
"""

import operator
import statistics
from dataclasses import replace

import pytest
import torch

from pypto_moe.kernels.chips import ASCEND_910
from pypto_moe.kernels.releases import Release
from pypto_moe.kernels.specs import W8A8
from pypto_moe.kernels.tiling.space import default_tiling
from pypto_moe.tools.common import options
from pypto_moe.tools.common.names import GROUPED_MATMUL
from pypto_moe.tools.common.presets import PRESETS, find_model
from pypto_moe.tools.workloads import FusedExperts, GroupedMatmul, MoeFusion, SelectExperts, measure
from pypto_moe.tools.workloads.base import TRIVIAL_CYCLES
from support.launches import launch_of
from support.models import changed
from support.shipped import TABLE, plugin_forms, workloads_for

ON_0_2_0 = pytest.mark.cycles_of(Release.WHEEL)
GLM = PRESETS["glm-4.5"]
ROUTING_CYCLES = {
    "glm-4.5": (9384, 9384, 9984, 10784),
    "glm-4.5-air": (9384, 9384, 9984, 10784),
    "deepseek-v3": (9384, 9384, 10784, 21026),
    "qwen3-30b-a3b": (6503, 6503, 7103, 7903),
    "glm-5": (9384, 9384, 10784, 20625),
    "deepseek-v4-flash": (9384, 9384, 10784, 21026),
    "qwen3.5-35b-a3b": (6503, 6503, 7903, 15264),
    "minimax-m2": (9384, 9384, 10784, 20625),
}


def shipped():
    for chip, problem in (key for key in TABLE if key[1].op != "select_experts"):
        is_headline = (chip, problem.op, problem.intermediate, problem.format) == (ASCEND_910, "moe_fusion", 192, W8A8)
        marks = () if is_headline and problem.max_tokens in (1, 16, 64) else pytest.mark.sweep
        yield pytest.param(chip, problem, marks=marks, id=f"{chip} {problem}")


@pytest.mark.parametrize(("chip", "problem"), list(shipped()))
@ON_0_2_0
def test_a_shipped_tiling_is_as_fast_as_its_table_says(chip, problem):
    workloads = {repr(workload.launches(chip)[-1].options): workload for workload in workloads_for(chip, problem)}
    assert max(measure.cycles(workload, chip) for workload in workloads.values()) <= TABLE[chip, problem].cycles


@pytest.mark.sweep
@pytest.mark.parametrize("model", ROUTING_CYCLES)
@ON_0_2_0
def test_each_presets_routing(model):
    """Presets with as many experts share a tiling of `select_experts`, so each has cycles of its own here."""
    measured = [measure.cycles(SelectExperts(PRESETS[model], tokens)) for tokens in (1, 16, 128, 1024)]
    assert all(map(operator.le, measured, ROUTING_CYCLES[model])), measured


@pytest.mark.sweep
@pytest.mark.parametrize("tokens", [1, 16, 128, 1024])
@pytest.mark.parametrize("form", list(plugin_forms()))
def test_fusing_pays(form, tokens):
    row = measure.modelled(replace(form, tokens=tokens))
    assert row["cycles"] < row["unfused_cycles"]


@pytest.mark.sweep
def test_prefill_scales():
    short, long = (measure.profiles(MoeFusion(GLM, tokens, 8))[0] for tokens in (1024, 10240))
    assert long.cycles <= 10 * short.cycles and long.workspace_bytes == short.workspace_bytes


def grouped(tokens, **fields):
    return measure.modelled(GroupedMatmul(find_model(GROUPED_MATMUL), tokens, **fields))


@pytest.mark.sweep
@pytest.mark.parametrize("seed", [0, 1, 2, 55])
@ON_0_2_0
def test_uneven_groups(seed):
    """Seed 55 draws a group of 98 rows, as about one seed in a hundred does."""
    row = grouped(72, routing="random", seed=seed)
    assert row["cycles"] <= 240_000 and row["bytes_moved"] <= 213e6


@pytest.mark.sweep
@ON_0_2_0
def test_the_grouped_matmul_grows_linearly():
    short, long = (grouped(tokens, routing="random")["cycles"] for tokens in (720, 1440))
    assert short <= 1_500_000 and long <= 2 * short


@pytest.mark.sweep
@pytest.mark.parametrize(("quant", "most"), [("w4a8", 400_000), ("w4a8-npu", 1_380_000)])
@pytest.mark.cycles_of(Release.WHEEL, Release.CANN_9_2)
def test_int4_weights(quant, most):
    assert grouped(72, quant=quant)["cycles"] <= most


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("tokens", "routing", "most"),
    [(16, "random", 1.35), (128, "random", 1.25), (1024, "random", 1.7), (1024, "skewed", 1.9)],
)
@ON_0_2_0
def test_routed_experts_stay_near_the_floor(tokens, routing, most):
    draws = FusedExperts(GLM, tokens, ep=8, routing=routing).draws()
    assert sum(measure.cycles(draw) / draw.floor_cycles(draw.arguments(values=False)) for draw in draws) <= 3 * most


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("model", "tokens", "fields", "cores", "most", "most_mb"),
    [
        ("qwen3-30b-a3b", 16, {"tp": 4}, 24, 155_000, 138),
        ("qwen3-30b-a3b", 16, {"tp": 4}, 20, 180_000, 138),
        ("qwen3-30b-a3b", 16, {"tp": 4, "quant": "none"}, 24, 250_000, 225),
        ("qwen3.5-35b-a3b", 16, {"tp": 4}, 24, 155_000, 122),
        ("qwen3.5-35b-a3b", 64, {"tp": 4}, 24, 315_000, 285),
        ("glm-4.5", 16, {"tp": 8}, 24, 385_000, 420),
        ("deepseek-v3", 1, {"tp": 8}, 24, 112_000, 64),
        ("deepseek-v3", 4, {"tp": 8}, 24, 290_000, 235),
        ("deepseek-v3", 64, {"tp": 8}, 24, 1_500_000, 1800),
        ("glm-4.5", 1024, {"ep": 8}, 24, 860_000, 790),
    ],
)
@ON_0_2_0
def test_routed_experts_under_the_default_rule(model, tokens, fields, cores, most, most_mb):
    draws = FusedExperts(PRESETS[model], tokens, **fields).draws()
    rows = [measure.modelled(draw, ASCEND_910.with_cores(cores)) for draw in draws]
    cycles, moved = (statistics.mean(row[name] for row in rows) for name in ("cycles", "bytes_moved"))
    assert cycles <= most and moved <= most_mb * 1e6


@pytest.mark.parametrize("cores", [24, 20])
@ON_0_2_0
def test_a_router_of_few_tokens_under_the_default_rule(cores):
    chip = ASCEND_910.with_cores(cores)
    (launch,) = MoeFusion(PRESETS["qwen3-30b-a3b"], 16, gate_dtype=torch.bfloat16).launches(chip)
    assert measure.host.model(launch.with_tiling(default_tiling(chip, launch.problem)), chip).cycles <= 15_146


def test_an_expert_without_tokens_costs_no_traffic():
    def bytes_moved(experts):
        workload = FusedExperts(changed(GLM, hidden=512, intermediate=256, experts=experts, top_k=1), 5)
        arguments = workload.arguments(values=False) | {"topk_ids": torch.ones(5, 1, dtype=torch.int32)}
        return measure.host.model(measure.modelled_launches(workload, arguments=arguments)[-1]).bytes_moved

    assert bytes_moved(16) == bytes_moved(64) > 3 * 512 * 256


@pytest.mark.sweep
@pytest.mark.parametrize("stages", TRIVIAL_CYCLES)
@ON_0_2_0
def test_the_attainable_floor_is_what_a_trivial_kernel_takes(stages):
    tensors = {"x": torch.ones(16, 16), "out": torch.ones(16, 16)}
    profile = measure.host.model(launch_of("support.trivial_kernel:trivial", tensors, stages=stages))
    assert (len(profile.tasks), profile.cycles) == (stages, TRIVIAL_CYCLES[stages])


@pytest.mark.sweep
@pytest.mark.parametrize(("tokens", "most"), [(16, 56_000), (256, 82_000), (1024, 140_000)])
@ON_0_2_0
def test_a_16_bit_shared_expert(tokens, most):
    assert measure.cycles(MoeFusion(GLM, tokens, 8, gate_dtype=torch.bfloat16, quant="none")) <= most


@pytest.mark.parametrize("cores", [20, 28])
def test_the_model_has_the_chips_cores(cores):
    (profile,) = measure.profiles(SelectExperts(GLM, 4096), ASCEND_910.with_cores(cores))
    assert len({task.core for task in profile.tasks}) == 2 * cores


@pytest.mark.cycles_of(Release.WHEEL, Release.CANN_9_2)
@pytest.mark.parametrize(
    ("model", "tp", "quant", "gate_dtype", "tokens", "most"),
    [
        ("glm-4.5", 8, "widened", "bf16", 1, 53_000),
        ("glm-4.5", 8, "widened", "bf16", 16, 52_000),
        ("glm-4.5", 8, "widened", "bf16", 32, 60_000),
        ("glm-4.5", 8, "widened", "fp32", 16, 60_000),
        ("deepseek-v4.1-flash", 8, "widened", "fp32", 8, 63_000),
        ("deepseek-v4.1-flash", 8, "w8a8", "fp32", 8, 85_000),
        ("glm-5", 16, "w8a8", "fp32", 16, 75_000),
        pytest.param("deepseek-v3", 1, "w8a8", "bf16", 16, 125_500, marks=pytest.mark.sweep),
    ],
)
def test_moe_fusion_at_decode(model, tp, quant, gate_dtype, tokens, most):
    assert measure.cycles(options.workload("moe_fusion", model, tokens, tp, gate_dtype, quant=quant)) <= most


@pytest.mark.sweep
@pytest.mark.cycles_of(Release.CANN_9_2)
@pytest.mark.parametrize(
    ("op", "model", "tp", "ep", "tokens", "most"),
    [
        ("moe_layer", "qwen3-30b-a3b", 4, 1, 1, 73_000),
        ("moe_layer", "qwen3-30b-a3b", 4, 1, 4, 110_000),
        ("moe_layer", "qwen3-30b-a3b", 4, 1, 16, 190_000),
        ("moe_layer", "glm-4.5", 8, 1, 1, 104_000),
        ("moe_layer", "glm-4.5", 8, 1, 4, 200_000),
        ("moe_layer", "glm-4.5", 8, 1, 16, 340_000),
        ("fused_experts", "qwen3.5-35b-a3b", 4, 1, 64, 270_000),
        ("fused_experts", "glm-4.5", 1, 8, 16, 330_000),
    ],
)
def test_routed_experts_at_decode(op, model, tp, ep, tokens, most):
    draws = (options.workload(op, model, tokens, tp, "bf16", ep=ep, seed=seed) for seed in range(3))
    assert statistics.mean(map(measure.cycles, draws)) <= most
