"""`moe_layer`, as one launch and as several."""

import pytest
import torch

import pypto_moe
from pypto_moe.interfaces.cpu import host, splitting
from pypto_moe.interfaces.cpu.emulator import program
from pypto_moe.interfaces.runtime import dispatch
from pypto_moe.interfaces.runtime.npu import schedules
from pypto_moe.kernels.chips import ASCEND_950
from pypto_moe.tools.workloads import MoeLayer, device
from support.cases import assert_accurate, assert_identical, assert_matches_reference
from support.emulation import as_generated_code
from support.models import changed, model_of

MODEL = model_of(hidden=128, experts=8, top_k=2, intermediate=64)
LAYER = MoeLayer(MODEL, 3)


def kernels(workload, **changes):
    launches = []
    workload.call_through(workload.arguments() | changes, launches.append)
    return [launch.kernel.name for launch in launches]


@pytest.mark.parametrize(
    "workload",
    [
        LAYER,
        MoeLayer(MODEL, 1),
        MoeLayer(changed(MODEL, shared_experts=0), 1, dtype=torch.float16, quant="none"),
        MoeLayer(changed(MODEL, groups=4, kept_groups=2, factor=2.5), 16, quant="widened"),
    ],
    ids=["w8a8", "w8a8 with one token", "16-bit without a shared expert", "16-bit shared expert"],
)
def test_one_launch_matches_the_reference(device, workload):
    assert kernels(workload) == ["decode_layer"]
    with schedules.as_captured():
        assert_matches_reference(workload, device)


@pytest.mark.parametrize(
    ("workload", "changes"),
    [
        (MoeLayer(MODEL, 17), {}),
        (MoeLayer(MODEL, 3, ep=2), {}),
        (LAYER, {"expert_mask": torch.ones(8, dtype=torch.int32)}),
        (LAYER, {"quantize_activations": False}),
    ],
    ids=["17 tokens", "expert parallel", "mask", "w8a16"],
)
def test_several_launches_match_the_reference(device, workload, changes):
    assert kernels(workload, **changes)[0] == "moe_fusion"
    assert_matches_reference(workload, device, nz=False, **changes)


@pytest.mark.usefixtures("cann_9")
def test_an_mxfp8_shared_expert_runs_in_moe_fusion():
    arguments, launches = LAYER.arguments(), []
    for name in ("shared_w13", "shared_w2"):
        arguments[name], arguments[f"{name}_scale"] = pypto_moe.quantize_mx(arguments[name].float())
    LAYER.call_through(arguments, launches.append, ASCEND_950)
    assert [launch.kernel.name for launch in launches] == ["moe_fusion", "decode_layer"]
    assert launches[0].tensors["w2"].dtype == torch.float8_e4m3fn and launches[1].options["shared_tiling"] is None


def test_several_launches_give_the_result_of_one(device):
    arguments = LAYER.to_device(LAYER.arguments(), device)
    with schedules.as_captured():
        one = LAYER.call(arguments)
    with schedules.as_captured(False):
        assert_identical(LAYER.call(arguments), one)


def test_a_launch_too_large_for_the_interpreter_becomes_several(monkeypatch):
    monkeypatch.setattr(splitting, "COMFORTABLE_BYTES", 0)
    names, run = [], host.run
    monkeypatch.setattr(host, "run", lambda launch, chip: names.append(launch.kernel.name) or run(launch, chip))
    assert_matches_reference(LAYER, "cpu")
    assert names == ["moe_fusion", "experts_decode"]


def test_a_map_entry_out_of_range_is_refused_on_the_cpu():
    with pytest.raises(ValueError, match="expert_map must hold values from -1 to 7, got 8"):
        LAYER.call(LAYER.arguments() | {"expert_map": torch.arange(1, 9).int()})


def test_an_empty_batch_launches_nothing():
    arguments = LAYER.arguments()
    with dispatch.intercept(lambda launch: pytest.fail("launched")):
        assert LAYER.call(arguments | {"hidden_states": arguments["hidden_states"][:0]}).shape == (0, MODEL.hidden)


@pytest.mark.usefixtures("each_version")
def test_a_capture_is_one_launch_of_one_variant_for_a_range_of_token_counts(launches, torch_npu):
    for tokens in range(9, 17):
        workload = MoeLayer(MODEL, tokens)
        with torch_npu.capturing():
            workload.call(workload.arguments())
    assert [launch.kernel.__name__ for launch in launches] == ["decode_layer"] * 8 and len(launches.compiled) == 1


def test_the_control_cpu_reads_no_value():
    (launch,) = LAYER.launches()
    assert not program.READS_A_VALUE.search(host.generate(launch).control_flow)


def test_results_repeat_and_rows_are_independent(device):
    arguments = LAYER.to_device(LAYER.arguments(), device)
    x = arguments["hidden_states"].flip(0)
    x[1] = torch.nan
    with schedules.as_captured():
        clean = LAYER.call(arguments)
        assert_identical(LAYER.call(arguments), clean)
        assert_identical(LAYER.call(arguments | {"hidden_states": x}).flip(0)[::2], clean[::2])
        assert_identical(LAYER.call(arguments | {"hidden_states": x[:1]}), clean[2:])


def test_a_captured_graph_replays_with_other_routing(npu_device):
    assert_accurate(device.check_replay(LAYER, npu_device))


@pytest.mark.emulator
@pytest.mark.parametrize("tokens", [1, 3])
def test_an_expert_that_no_token_chose_has_no_effect(tokens):
    workload = MoeLayer(MODEL, tokens)
    arguments, unchosen = workload.arguments(), [0, 3, 7]
    arguments["e_score_correction_bias"][unchosen] = -10
    spoiled = {name: arguments[name].clone() for name in ("w13_scale", "w2_scale")}
    for scale in spoiled.values():
        scale[unchosen] = torch.nan
    with as_generated_code():
        assert_accurate(workload.check(arguments, workload.call(arguments | spoiled)))
