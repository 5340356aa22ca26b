"""Every op against torch_npu, eagerly and under graph replay. Without an NPU the same bodies run on a stand-in."""

import importlib.util
import os
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from pypto_moe.interfaces.runtime import npu
from pypto_moe.interfaces.runtime.npu import launcher
from pypto_moe.tools.common.names import GROUPED_MATMUL
from pypto_moe.tools.common.presets import PRESETS, find_model
from pypto_moe.tools.verify import verification
from pypto_moe.tools.workloads import (
    WORKLOADS,
    FusedExperts,
    GroupedMatmul,
    MoeFusion,
    device,
)
from support import stand_in
from support.cases import DECODE, SMALL, assert_accurate
from support.models import changed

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


def test_a_golden_that_should_run_and_fails_fails_the_check(torch_npu):
    def refuse(*arguments, **keywords):
        raise RuntimeError("aclnnQuantMatmul is not in this CANN")

    torch_npu.npu_quant_matmul = refuse
    failures = verification.on_device(MoeFusion(SMALL, 7), torch.device("cpu")).failures
    assert len(failures) == 1 and "aclnnQuantMatmul" in failures[0]


@pytest.mark.parametrize(("hidden", "intermediate", "is_taken"), [(256, 96, True), (128, 96, False), (256, 88, False)])
def test_the_stock_grouped_matmul_gets_only_what_it_takes(npu_device, hidden, intermediate, is_taken):
    workload = GroupedMatmul(changed(SMALL, hidden=hidden, intermediate=intermediate, experts=8), 3)
    errors = device.check_eager(workload, npu_device, nz=False)
    assert_accurate(errors)
    assert any("torch_npu" in name for name in errors) == is_taken


@pytest.mark.any_pypto
def test_the_stand_in_has_the_real_schemas():
    if wheel := os.environ.get("TORCH_NPU_WHEEL"):
        text = zipfile.ZipFile(wheel).read(SCHEMA_FILE).decode()
    elif spec := importlib.util.find_spec("torch_npu"):
        text = (Path(spec.origin).parents[1] / SCHEMA_FILE).read_text()
    else:
        pytest.skip("needs torch_npu installed, or TORCH_NPU_WHEEL naming its wheel as in .ci/run")
    assert [schema for schema in stand_in.SCHEMAS if schema not in text] == []
