import json
import os
from dataclasses import replace

import pytest
import torch

from pypto_moe.interfaces.cpu.emulator import requirements
from pypto_moe.interfaces.runtime.npu import padding
from pypto_moe.kernels.catalog import DECODE_LAYER
from pypto_moe.kernels.chips import ASCEND_910
from pypto_moe.kernels.tiling.classes import MatmulTiling
from pypto_moe.tools.common import options
from pypto_moe.tools.common.names import TP_SIZES
from pypto_moe.tools.common.presets import PRESETS
from pypto_moe.tools.verify import chip_rules, verification
from pypto_moe.tools.verify.variants import variants
from pypto_moe.tools.workloads import MoeFusion, MoeLayer
from support.cases import SMALL


def test_report(command, small, tmp_path):
    done = command("verify", *small, "--op", "gate", "--tokens", "3,20", "--report", tmp_path / "report.json")
    assert done.status == 0 and "2 variants passed, 0 failed" in done.out
    results = json.loads((tmp_path / "report.json").read_text())["results"]
    assert [(row["failures"], row["workspace_bytes"] > 0) for row in results] == [([], True)] * 2
    emulated = not requirements.missing()
    assert results[0]["checks"] == ["generated code", *["emulator"] * emulated, "interpreter"]
    assert list(results[0]["errors"]) == [*["emulated logits"] * emulated, "logits"]
    assert ("not emulated" in done.out) != emulated


def test_generated_code_is_checked_with_no_emulator(command, small, monkeypatch):
    monkeypatch.setattr(requirements, "missing", lambda: "Install clang.")
    monkeypatch.setattr(padding, "spare_rows", lambda launch: {})
    done = command("verify", *small, "--op", "gate", "--tokens", 3)
    assert done.status == 1 and "not emulated. Install clang." in done.out and "room_for_loads: " in done.out


def test_the_report_is_written_after_each_variant(command, small, tmp_path, monkeypatch):
    report, seen = tmp_path / "report.json", []

    def check(*_):
        seen.append(len(json.loads(report.read_text())["results"]))
        return verification.Verdict()

    monkeypatch.setattr(options, "target", lambda *_, **__: (torch.device("cpu", 0), ASCEND_910))
    monkeypatch.setattr(verification, "before_device", check)
    monkeypatch.setattr(verification, "in_own_process", lambda *_: verification.Verdict())
    assert command("verify", *small, "--op", "gate", "--tokens", "1,3,20", "--report", report).status == 0
    assert seen == [0, 1, 2]


def test_a_compile_that_ends_its_process_spoils_no_other_variant(command, small, monkeypatch):
    isolated, calls = verification.in_own_process, [(os._exit, 1), (verification.Verdict,)]
    monkeypatch.setattr(options, "target", lambda *_, **__: (torch.device("cpu", 0), ASCEND_910))
    monkeypatch.setattr(verification, "before_device", lambda *_: verification.Verdict())
    monkeypatch.setattr(verification, "in_own_process", lambda *_: isolated(*calls.pop(0)))
    done = command("verify", *small, "--op", "gate", "--tokens", "1,3")
    assert done.status == 1 and "ended" in done.out and "1 variants passed, 1 failed" in done.out


def test_a_cpu_check_that_fails_leaves_the_devices_to_run(torch_npu, monkeypatch):
    monkeypatch.setattr(verification, "check_code", lambda *_: {}["inputTensors"])
    monkeypatch.setattr(verification.requirements, "missing", lambda: "Install clang.")
    workload = options.workload("gate", "k=64,n=64,e=8", 3, None)
    verdict = verification.before_device(workload, ASCEND_910)
    verdict = verification.on_device(workload, torch.device("cpu"), verdict=verdict)
    assert set(verdict.failures) == {"KeyError('inputTensors')"} and "replay logits" in verdict.errors


def test_the_served_variant_is_the_one_that_is_compiled():
    for variant in variants(["fused_experts"], ["glm-4.5"], [None], None, False, ASCEND_910):
        arguments = variant.workload.arguments(values=False)
        assert (len(arguments["w13"]), arguments["topk_ids"].shape[1], len(arguments["expert_map"])) == (20, 8, 160)


def test_a_broken_rule_fails(command, small, monkeypatch):
    monkeypatch.setitem(chip_rules.CASTS, "BF16", set())
    done = command("verify", *small, "--op", "gate", "--tokens", 3)
    assert done.status == 1 and "from BF16 to FP32" in done.out and "0 variants passed, 1 failed" in done.out


def test_the_order_of_the_hosts_sums_fails_no_sound_tiling():
    """If the golden's matmuls run on two threads, one activation of this case rounds the other way."""
    workload = MoeFusion(PRESETS["glm-4.5"], 7, 8, quant="none")

    def check(launch):
        tiling = replace(launch.tiling, up=MatmulTiling(m=16, n=64, k=1280, splits=2))
        failures.append(verification.check_interpreted(launch.with_tiling(tiling), ASCEND_910))

    failures = []
    workload.call_through(workload.arguments(), check)
    assert failures == [[]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_interpreter_gets_sums_that_are_exact_in_any_order(dtype):
    drawn = MoeFusion(PRESETS["deepseek-v3"], 19, 8, dtype, quant="none", transposed=True).arguments()
    x, w13 = (verification.with_exact_sums(drawn)[name] for name in ("hidden_states", "w13"))
    assert torch.equal((x.float() @ w13.float()).double(), x.double() @ w13.double())
    assert w13.stride() == drawn["w13"].stride() and torch.allclose(w13, drawn["w13"], atol=2**-13)


@pytest.mark.sweep
def test_a_wide_16_bit_expert_passes():
    """As drawn, 15 values of its partial block differ by one step of bf16 after the passes."""
    workload = MoeFusion(PRESETS["deepseek-v4-flash"], 67, 1, quant="none")
    assert verification.on_host(workload, ASCEND_910).failures == []


def test_each_variant_is_selected_once():
    assert len(list(variants(["moe_fusion"], ["glm-4.5"], [8], None, False, ASCEND_910))) == 9 + 2  # captured and eager
    types = 8  # of the gate, the input and the layout
    forms = 4 + 5  # plain, with logits and hashed by two types; a 16-bit weight is also transposed
    assert len(list(variants(["moe_fusion"], ["glm-4.5"], [8], None, True, ASCEND_910))) == 11 * types * forms
    assert len(list(variants(["select_experts"], ["glm-4.5"], TP_SIZES, [16], True, ASCEND_910))) == 3  # two hashed


@pytest.mark.parametrize(("op", "ep"), [("moe_layer", None), ("fused_experts", 1)])
def test_the_fixed_schedule_is_what_gets_verified(op, ep):
    chosen = list(variants([op], ["glm-4.5"], [8 if ep else None], [1, 3] if ep else None, False, ASCEND_910, ep))
    sizes = [(8, 1), (8, 3)] if ep else [(8, 1), (8, 4), (8, 7)]
    assert [(variant.workload.tp, variant.workload.tokens) for variant in chosen] == sizes
    for variant in chosen:
        for subject in (variant.workload, variant.workload.for_interpreting()):
            assert [launch.kernel for launch in subject.launches()] == [DECODE_LAYER]


def test_a_layer_that_is_cut_down_for_the_interpreter_keeps_the_tuned_tiles():
    workload = MoeLayer(PRESETS["glm-4.5"], 7, 8)
    (whole,), (small,) = workload.launches(), workload.for_interpreting().launches()
    tuned = replace(whole.tiling, act_rows=2)
    tiling = verification._tiled(small, {whole.problem: tuned}).tiling
    assert (tiling.act_rows, tiling.up, tiling.places) == (2, tuned.up, 2)


def test_a_widened_shared_expert_gets_exact_sums_too():
    arguments = verification.with_exact_sums(MoeLayer(SMALL, 3, quant="widened").arguments())
    x, w13 = arguments["hidden_states"], arguments["shared_w13"]
    assert torch.equal((x.float() @ w13.float()).double(), x.double() @ w13.double())


def test_a_whole_layer_passes(command, small):
    done = command("verify", *small, "--op", "moe_layer", "--tp", 2, "--tokens", 3)
    assert done.status == 0 and "1 variants passed, 0 failed" in done.out
