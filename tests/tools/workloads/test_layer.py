"""The workload of `moe_layer` must launch what a `MoELayer` does, and serve every command."""

import json
from dataclasses import replace

import pytest
import torch

from pypto_moe import MoELayer
from pypto_moe.interfaces.runtime import dispatch, tilings
from pypto_moe.kernels.chips import ASCEND_910
from pypto_moe.tools.workloads.base import retiled
from pypto_moe.tools.workloads.layer import MoeLayer
from pypto_moe.tools.workloads.rivals import rival_of
from support.cases import SMALL
from support.hf_models import small_model


@pytest.mark.parametrize(("tokens", "dtype"), [(1, torch.float32), (16, torch.bfloat16), (100, torch.bfloat16)])
@pytest.mark.parametrize(("family", "quant"), [("glm4_moe", "w8a8"), ("glm4_moe", None), ("qwen3_moe", "w8a8")])
def test_it_has_the_launches_of_a_real_layer(family, quant, tokens, dtype):
    layer, real = MoELayer.from_transformers(small_model(family).model.layers[-1].mlp.to(dtype), quant), []
    with dispatch.intercept(real.append):
        layer(torch.zeros(tokens, layer.config.hidden).bfloat16())
    ours = MoeLayer(layer.config, tokens, gate_dtype=layer.gate_weight.dtype, quant=quant or "none").launches()
    assert [(one.kernel, one.choice, one.options) for one in ours] == [
        (one.kernel, one.choice, one.options) for one in real
    ]


@pytest.fixture
def bench(command, small):
    return lambda op, *flags: json.loads(command("bench", *small, "--op", op, "--tp", 2, "--json", *flags).out)[0]


def test_a_decode_layer_is_one_launch_that_waits_for_no_value(command):
    """Five tokens leave most of the 128 places unused."""
    flags = "--op", "moe_layer", "--model", "qwen3-30b-a3b", "--tp", 4, "--tokens", 5, "--json"
    (row,) = json.loads(command("bench", *flags).out)
    assert row["launches"] == 1 and row["reads_on_control_cpu"] is False
    assert row["trips_built"] > 16 and row["uncorrected_cycles"] > row["cycles"]


def test_the_figures_of_several_launches_add_up(bench):
    layer, fusion = (bench(op, "--tokens", 20) for op in ("moe_layer", "moe_fusion"))
    routed = bench("fused_experts", "--tokens", 20, "--ep", 1)
    assert layer["reads_on_control_cpu"] is True and "uncorrected_cycles" not in layer
    for key in ("launches", "bytes_moved", "trips_built"):
        assert layer[key] == fusion[key] + routed[key]


def test_its_rival_computes_the_layer(torch_npu):
    workload = MoeLayer(SMALL, 5)
    rival = rival_of(workload)
    (error,) = workload.check(workload.arguments(), rival.call(rival.arguments())).values()
    assert 0 < error.value < 0.035


def test_another_tiling_gets_the_scratch_that_the_op_would_give_it():
    (usual,) = (workload := MoeLayer(SMALL, 5)).launches()
    tiling = replace(usual.tiling, trips=usual.tiling.trips + 3)
    with tilings.on_trial(ASCEND_910, usual.problem, tiling, usual.choice.scheduling):
        (served,) = workload.launches()
    shapes = [launch.tensors["place_results"].shape for launch in (retiled(usual, tiling), served, usual)]
    assert shapes[0] == shapes[1] != shapes[2]


@pytest.mark.parametrize(("tokens", "ep"), [(3, 1), (3, 2), (64, 1), (100, 1)])
def test_tuning_times_and_verifies_the_launch_that_it_tunes(tokens, ep):
    workload = MoeLayer(SMALL, tokens, ep=ep)
    for problem in filter(None, (launch.problem for launch in workload.launches())):
        tuned = workload.for_tuning(problem)
        for subject in (tuned, tuned.for_verifying()):
            assert problem in [launch.problem for launch in subject.launches()]
