"""The options of the newer models: their maths, their errors, and torch.compile."""

import math

import pytest
import torch

import pypto_moe
from pypto_moe import reference
from pypto_moe.interfaces.cpu import host
from pypto_moe.tools.workloads import FusedExperts, MoeFusion, SelectExperts, SharedExpert
from support.cases import assert_accurate, assert_identical
from support.models import changed
from support.options import EVERY, GATED, HASHED, PLAIN, ROUTED, TOGETHER


@pytest.mark.parametrize("name", EVERY)
def test_against_the_reference(device, name):
    arguments = (workload := EVERY[name]).arguments()
    assert_accurate(workload.check(arguments, workload.call(workload.to_device(arguments, device))))


@pytest.mark.parametrize("name", TOGETHER)
def test_under_torch_compile(device, name):
    torch.compiler.reset()
    arguments = (workload := TOGETHER[name]).to_device(workload.arguments(), device)
    compiled = torch.compile(workload.call, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_identical(compiled(arguments), workload.call(arguments))


def test_sqrtsoftplus_from_the_smallest_logits_to_the_largest(device):
    logits = torch.linspace(-80, 200, 4096).view(-1, 8)
    weights, ids = pypto_moe.select_experts(logits.to(device), 8, False, scoring_func="sqrtsoftplus")
    wanted = logits.double().exp().log1p().sqrt().gather(1, ids.cpu().long())
    torch.testing.assert_close(weights.cpu().double(), wanted, rtol=1e-3, atol=0)


@pytest.mark.parametrize("home", [pypto_moe, reference], ids=["op", "reference"])
@pytest.mark.parametrize(("gate", "up", "g", "u"), [(9, 9, 2, 2), (-3, -9, -3, -2), (1, -1, 1, -1)])
def test_swiglu_and_the_shared_gate_by_hand(home, gate, up, g, u):
    x, w13, w2 = torch.ones(1, 1).half(), torch.tensor([[gate, up]]).half(), torch.ones(1, 1).half()
    options = {"swiglu_limit": 2, "swiglu_alpha": 1.5, "swiglu_beta": 0.25, "shared_gate_weight": torch.tensor([0.5])}
    wanted = g / (1 + math.exp(-1.5 * g)) * (u + 0.25) / (1 + math.exp(-0.5))
    assert home.ffn_shared_expert_quant(x, w13, None, w2, None, **options).item() == pytest.approx(wanted, rel=2e-3)


def test_without_a_shared_expert_there_is_one_launch_and_no_result():
    workload, launches = MoeFusion(changed(PLAIN, shared_experts=0), 5), []
    assert workload.call_through(workload.arguments(), launches.append)[2] is None and len(launches) == 1


@pytest.mark.parametrize("kind", [SharedExpert, MoeFusion, FusedExperts])
def test_transposed_weights_are_read_in_place(kind):
    workload, launches = kind(ROUTED, 3, quant="none", transposed=True), []
    arguments = workload.arguments()
    workload.call_through(arguments, launches.append)
    assert all(launches[-1].tensors[name].data_ptr() == arguments[name].data_ptr() for name in ("w13", "w2"))


def test_one_weight_alone_may_be_transposed():
    arguments = (workload := SharedExpert(PLAIN, 3, quant="none", transposed=True)).arguments()
    assert_accurate(workload.check(arguments, workload.call(arguments | {"w2": arguments["w2"].contiguous()})))


@pytest.mark.parametrize("run", [host.interpret, pytest.param(host.emulate, marks=pytest.mark.emulator)])
def test_a_hash_out_of_range_stays_in_bounds_where_nothing_can_look(run):
    arguments = (workload := SelectExperts(HASHED, 3)).arguments()
    table = arguments["tid2eid"].clone()
    table[0, 0], table[-1, 1] = -4, 2**31 - 1
    wild = {"input_ids": torch.tensor([-1, 2**31 - 1, 1000]), "tid2eid": table}
    tame = {"input_ids": torch.tensor([0, 999, 999]), "tid2eid": table.clamp(0, 23)}
    assert_accurate(workload.check(arguments | tame, workload.call_through(arguments | wild, run)))


HASH, FUSION, NO_SHARED = SelectExperts(HASHED, 1), MoeFusion(GATED, 1), MoeFusion(changed(PLAIN, shared_experts=0), 1)
FLOAT = SharedExpert(PLAIN, 1, quant="none")


@pytest.mark.parametrize(
    ("workload", "change", "error", "message"),
    [
        (HASH, {"input_ids": None}, ValueError, "input_ids must be given"),
        (HASH, {"tid2eid": None}, ValueError, "tid2eid must be given"),
        (HASH, {"input_ids": torch.tensor([1000])}, ValueError, "input_ids must hold values from 0 to 999, got 1000"),
        (HASH, {"input_ids": torch.tensor([[1]])}, ValueError, r"input_ids must have shape \[1\]"),
        (HASH, {"input_ids": torch.ones(1)}, TypeError, "input_ids must have dtype"),
        (HASH, {"tid2eid": torch.full((1000, 6), 24)}, ValueError, "tid2eid must hold values from 0 to 23, got 24"),
        (HASH, {"tid2eid": torch.ones(1000, 5).int()}, ValueError, r"tid2eid must have shape \[vocabulary, 6\]"),
        (FUSION, {"swiglu_limit": 0}, ValueError, "swiglu_limit must be positive or None, got 0"),
        (FUSION, {"swiglu_alpha": None}, TypeError, "swiglu_alpha must be a float"),
        (FUSION, {"swiglu_beta": math.nan}, ValueError, "swiglu_beta must be finite"),
        (FUSION, {"shared_gate_weight": torch.ones(2, 256)}, ValueError, "shared_gate_weight must have shape"),
        (FUSION, {"router_logits_out": torch.ones(1, 23)}, ValueError, "router_logits_out must have shape"),
        (FUSION, {"router_logits_out": torch.ones(1, 24).half()}, TypeError, "router_logits_out must have dtype"),
        (FUSION, {"w13": None}, TypeError, "w13 must be a torch.Tensor, got NoneType"),
        (NO_SHARED, {"ffn_res": torch.ones(1, 256).bfloat16()}, ValueError, "ffn_res must be None without a shared"),
        (NO_SHARED, {"shared_gate_weight": torch.ones(256)}, TypeError, "w2 must be a torch.Tensor, got NoneType"),
        (FLOAT, {"w2_scale": torch.ones(256)}, ValueError, "w2_scale must be None with torch.bfloat16 weights"),
        (FLOAT, {"w2": torch.ones(96, 256).half()}, TypeError, "w2 must have dtype .* or torch.bfloat16, got"),
        (SharedExpert(PLAIN, 1), {"w2": torch.ones(256, 96).char().T}, ValueError, "w2 must be contiguous"),
        (FusedExperts(ROUTED, 1), {"activation": "gelu"}, ValueError, "activation must be 'swiglu' with swiglu_limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments(workload, change, error, message):
    with pytest.raises(error, match=message):
        workload.call(workload.arguments() | change)
