"""Calls that could give a wrong result with no error."""

import gc
import threading

import pytest
import torch

import pypto_moe
from pypto_moe.interfaces.cpu import host, pool
from pypto_moe.interfaces.cpu.emulator import requirements
from pypto_moe.interfaces.runtime import targets
from pypto_moe.kernels.chips import ASCEND_950
from pypto_moe.tools.workloads import WORKLOADS, FusedExperts
from support.cases import assert_accurate
from support.emulation import as_generated_code
from support.models import model_of

MODEL = model_of(hidden=64, experts=4, top_k=2, intermediate=32)


def live_storages():
    gc.collect()
    return {x.untyped_storage().data_ptr(): x for x in gc.get_objects() if type(x) is torch.Tensor and x.is_cpu}


@pytest.mark.parametrize("tokens", [7, 300])
@pytest.mark.parametrize("kind", WORKLOADS.values())
def test_no_launch_reads_values_that_an_earlier_call_has_left(kind, tokens):
    """vLLM's level-2 sleep discards such a tensor, and a captured graph would go on reading it."""
    workload, launches = kind(MODEL, tokens), []
    workload.launches()
    kept = live_storages()
    workload.call_through(workload.arguments(), launches.append)
    read = {name for launch in launches for name, x in launch.having().items() if x.data_ptr() in kept}
    assert launches and read <= {"dummy_value"}  # whose values do not matter


def test_two_threads_write_their_own_columns_of_one_buffer(monkeypatch):
    ids, logits = torch.full((3, 4), -1, dtype=torch.int32), torch.randn(2, 3, 8)
    both_have_begun, call = threading.Barrier(2), pool.call
    monkeypatch.setattr(pool, "call", lambda *args, **kwargs: (both_have_begun.wait(), call(*args, **kwargs))[1])
    threads = [
        threading.Thread(target=pypto_moe.select_experts, args=(own, 2, True), kwargs={"topk_ids": window})
        for own, window in zip(logits, ids.split(2, 1), strict=True)
    ]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert ids.tolist() == torch.cat(list(logits.topk(2).indices), 1).tolist()


@pytest.mark.parametrize("runner", ["interpreter", pytest.param("emulator", marks=pytest.mark.emulator)])
@pytest.mark.parametrize(("name", "code"), [("w2", 0x7F), ("w13", 0xFF)])
def test_an_fp8_nan_stays_nan_on_a_910(name, code, runner, monkeypatch):
    monkeypatch.setenv("PYPTO_MOE_CPU", runner)
    workload = FusedExperts(MODEL, 2, quant="fp8")
    arguments = workload.arguments() | {"topk_ids": torch.tensor([[0, 1], [2, 3]], dtype=torch.int32)}
    arguments[name].view(torch.uint8)[1, 3, 5] = code
    is_nan = workload.call(arguments).isnan()
    assert is_nan[0, 5] and is_nan.equal(pypto_moe.reference.fused_experts(**arguments).isnan())


def full_range_fp8():
    workload = FusedExperts(MODEL, 2, quant="fp8")
    arguments = workload.arguments()
    for name in ("w13", "w2"):
        arguments[name] = (arguments[name].float() * 3.5).to(torch.float8_e4m3fn)
        arguments[f"{name}_scale"] /= 3.5
    return workload, arguments


@pytest.mark.emulator
def test_a_950s_fp8_weights_reach_448():
    workload, arguments = full_range_fp8()
    with targets.modelling(ASCEND_950):
        assert host.runner() == "interpreter"
        assert_accurate(workload.check(arguments, workload.call(arguments)))


def test_without_the_emulator_a_950s_fp8_is_refused(monkeypatch):
    monkeypatch.setattr(requirements, "missing", lambda: "Install clang.")
    workload, arguments = full_range_fp8()
    with targets.modelling(ASCEND_950), pytest.raises(pypto_moe.KernelError, match=r"emulator\. Install clang"):
        workload.call(arguments)


@pytest.mark.emulator
def test_an_empty_tile_passes_the_headers_asserts():
    workload = WORKLOADS["ffn_shared_expert_quant"](MODEL, 7)
    with as_generated_code():
        assert_accurate(workload.check(arguments := workload.arguments(), workload.call(arguments)))
