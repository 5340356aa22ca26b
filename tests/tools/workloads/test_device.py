"""Every op against torch_npu, eagerly and under graph replay. Without an NPU the same bodies run on a stand-in."""

import importlib.util
import itertools
import os
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from pypto_moe import reference
from pypto_moe.interfaces.runtime import npu
from pypto_moe.interfaces.runtime.npu import launcher
from pypto_moe.kernels.chips import ASCEND_910
from pypto_moe.tools.common.names import GROUPED_MATMUL
from pypto_moe.tools.common.presets import PRESETS, find_model
from pypto_moe.tools.verify import verification
from pypto_moe.tools.workloads import (
    WORKLOADS,
    FusedExperts,
    GroupedMatmul,
    LogitsAndShared,
    MoeFusion,
    accuracy,
    device,
    measure,
    stock,
)
from support import stand_in
from support.cases import DECODE, SMALL, assert_accurate
from support.models import changed
from support.options import GATED, HASHED, LIMITED, PLAIN, ROUTED

SCHEMA_FILE = "torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml"


@pytest.mark.parametrize("tokens", [1, 33, 1026])
@pytest.mark.parametrize("kind", DECODE)
def test_against_torch_npu(npu_device, kind, tokens):
    assert_accurate(device.check_eager(kind(PRESETS["qwen3-30b-a3b"], tokens, 4), npu_device))


@pytest.mark.sweep
@pytest.mark.soc("910", "950")
@pytest.mark.parametrize("tokens", [1, 2, 7, 16, 31, 64, 100, 256, 512, 1024, 1026])
@pytest.mark.parametrize(("model", "tp"), [("glm-4.5", 8), ("glm-4.5", 1), ("glm-4.5-air", 16), ("deepseek-v3", 8)])
@pytest.mark.parametrize("kind", DECODE)
def test_presets_on_the_chip(chip_device, kind, model, tp, tokens):
    assert verification.on_device(kind(PRESETS[model], tokens, tp), chip_device).failures == []


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", WORKLOADS.values())
def test_replay_sees_changed_inputs(npu_device, kind, dtype):
    assert_accurate(device.check_replay(kind(SMALL, 7, dtype=dtype), npu_device))


@pytest.mark.sweep
@pytest.mark.soc("910", "950")
@pytest.mark.parametrize("tokens", [1, 4, 7, 128, 256, 1026])
@pytest.mark.parametrize(
    "workload",
    [FusedExperts(PRESETS["qwen3-30b-a3b"], 1, ep=8, quant=quant) for quant in FusedExperts.quants]
    + [GroupedMatmul(find_model(GROUPED_MATMUL), 1, quant=quant) for quant in GroupedMatmul.quants],
    ids=lambda workload: f"{workload.op}-{workload.quant}",
)
def test_routed_experts_on_the_chip(chip_device, workload, tokens):
    assert verification.on_device(replace(workload, tokens=tokens), chip_device).failures == []


@pytest.mark.parametrize("nz", [False, True])
def test_both_device_checks_use_the_variants_layout(torch_npu, monkeypatch, nz):
    layouts = []
    monkeypatch.setattr(npu, "holds", lambda tensor: True)
    monkeypatch.setattr(launcher, "run", lambda launch: layouts.append(npu.storage_format(launch.tensors["w2"])))
    verification.on_device(MoeFusion(SMALL, 3), torch.device("cpu"), nz)
    assert layouts == [stand_in.NZ if nz else stand_in.ND] * 3


def test_replay_of_the_decode_path_follows_new_routing(npu_device):
    assert_accurate(device.check_replay(FusedExperts(SMALL, 3, ep=2), npu_device))


def test_a_replay_that_does_nothing_fails(torch_npu, monkeypatch):
    monkeypatch.setattr(stand_in.Graph, "replay", lambda self: None)
    failures = verification.on_device(MoeFusion(SMALL, 7), torch.device("cpu")).failures
    assert failures and all(failure.startswith("replay") for failure in failures)


ON_A_950 = [pytest.mark.soc("950"), pytest.mark.sweep]
STOCK_FORMS = {
    **{
        f"{name} {quant}": MoeFusion(model, 7, 8, quant=quant)
        for name, model in PRESETS.items()
        for quant in ("w8a8", "none")
    },
    "bf16 gate": MoeFusion(PLAIN, 7, gate_dtype=torch.bfloat16),
    "fp16": MoeFusion(PLAIN, 7, dtype=torch.float16),
    "limited and gated": MoeFusion(GATED, 7),
    "hashed": MoeFusion(HASHED, 7),
    "not renormalised": MoeFusion(changed(PLAIN, renormalize=False), 7),
    "groups by their best": MoeFusion(changed(SMALL, has_bias=False), 7),
    "no top-k": LogitsAndShared(LIMITED, 7),
    "logits alone": LogitsAndShared(changed(PLAIN, shared_experts=0), 7),
    "routed": FusedExperts(changed(SMALL, intermediate=64), 7, ep=2),
    "routed, limited": FusedExperts(ROUTED, 7),
    "routed, 16-bit": FusedExperts(SMALL, 7, ep=2, quant="none"),
}


@pytest.mark.parametrize("form", STOCK_FORMS)
def test_the_stock_sequence_computes_the_same(npu_device, form):
    assert_stock_computes_the_same(STOCK_FORMS[form], npu_device)


@pytest.mark.parametrize("npu_device", ["stand-in", pytest.param("npu", marks=ON_A_950)], indirect=True)
def test_the_stock_mxfp8_sequence_computes_the_same(npu_device):
    if npu_device.type == "cpu":
        npu.backend().npu.get_soc_version = lambda: 260
    assert_stock_computes_the_same(MoeFusion(changed(GATED, intermediate=64), 7, quant="mxfp8"), npu_device)


def assert_stock_computes_the_same(workload, npu_device):
    on_host = workload.arguments()
    on_device = workload.to_device(on_host, npu_device)
    for name, (error, tolerance) in workload.check(on_host, stock.golden(workload.op, on_device)).items():
        assert error <= (accuracy.STOCK_FFN_TOLERANCE if tolerance == accuracy.FFN_TOLERANCE else tolerance), name
    stock.rival(workload.op, on_device)()


def test_the_rival_ranks_groups_as_vllm_ascend_does(torch_npu):
    arguments = (workload := MoeFusion(changed(SMALL, has_bias=False), 64)).arguments()
    ids = stock.rival(workload.op, arguments)()[1]
    assert ids.equal(reference.moe_fusion(**arguments | {"group_score": "top2_sum"})[1])
    assert not ids.equal(reference.moe_fusion(**arguments)[1])


@pytest.mark.parametrize(("hidden", "intermediate", "is_taken"), [(256, 96, True), (128, 96, False), (256, 88, False)])
def test_the_stock_grouped_matmul_gets_only_what_it_takes(npu_device, hidden, intermediate, is_taken):
    workload = GroupedMatmul(changed(SMALL, hidden=hidden, intermediate=intermediate, experts=8), 3)
    errors = device.check_eager(workload, npu_device, nz=False)
    assert_accurate(errors)
    assert any("torch_npu" in name for name in errors) == is_taken


def test_routed_experts_are_timed_beside_the_stock_sequence(torch_npu, monkeypatch):
    monkeypatch.setattr(stand_in.Graph, "replay", lambda self: None)
    rows = (
        measure.measured(FusedExperts(SMALL, 3, ep=8, quant=q), torch.device("cpu"), ASCEND_910)
        for q in ("w8a8", "fp8")
    )
    assert next(rows)["stock_cycles"] == 90_000 and "--quant fp8" in next(rows)["stock_error"]


def test_timing_is_the_median_replay(torch_npu, monkeypatch):
    monkeypatch.setattr(stand_in.Graph, "replay", lambda self: None)
    # Each replay has ten calls. No mean, extreme, first, middle or last of these milliseconds is their median.
    replays = itertools.cycle([0.4] * 3 + [0.5] + [9.0] * 10 + [0.3] * 7)
    torch_npu.npu.Event(enable_timing=True).elapsed_time = lambda other: next(replays)
    row = measure.measured(MoeFusion(SMALL, 7), torch.device("cpu"), ASCEND_910)
    assert row == {"source": "device", "cycles": 90_000, "unfused_cycles": 270_000, "stock_cycles": 90_000}


@pytest.mark.any_pypto
def test_the_stand_in_has_the_real_schemas():
    if wheel := os.environ.get("TORCH_NPU_WHEEL"):
        text = zipfile.ZipFile(wheel).read(SCHEMA_FILE).decode()
    elif spec := importlib.util.find_spec("torch_npu"):
        text = (Path(spec.origin).parents[1] / SCHEMA_FILE).read_text()
    else:
        pytest.skip("needs torch_npu installed, or TORCH_NPU_WHEEL naming its wheel as in .ci/run")
    assert [schema for schema in stand_in.SCHEMAS if schema not in text] == []


def test_the_stock_op_is_timed_on_its_own_int4_layout():
    rivals = [GroupedMatmul(SMALL, 3, quant=quant).for_stock() for quant in GroupedMatmul.quants]
    assert [rival.arguments()["w"].dtype for rival in rivals] == [torch.int8, torch.int32, torch.int32]
