"""A wrong argument is named, with what was wanted and what came, before anything runs."""

import subprocess
import sys

import numpy
import pytest
import torch

import pypto_moe
from pypto_moe.interfaces.runtime import dispatch
from pypto_moe.tools.workloads import MoeFusion, MoeLayer, SelectExperts
from support.cases import DECODE, SMALL, poisoned_outputs

pytestmark = [pytest.mark.any_pypto, pytest.mark.quick]


@pytest.fixture(autouse=True)
def no_launch():
    with dispatch.intercept(lambda launch: pytest.fail("launched")):
        yield


def valid(kind):
    workload = kind(SMALL, 5)
    return workload, workload.arguments() | poisoned_outputs(workload, "cpu")


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda t: t.tolist(), TypeError, "must be a torch.Tensor, got list"),
        (lambda t: t.double(), TypeError, "must have dtype torch.*, got torch.float64"),
        (lambda t: t[None], ValueError, r"must have shape \[.*\], got \[1, "),
    ],
)
@pytest.mark.parametrize("kind", [*DECODE, MoeLayer])
def test_every_tensor_is_checked(kind, spoil, error, message):
    workload, arguments = valid(kind)
    for name in (name for name, value in arguments.items() if torch.is_tensor(value)):
        with pytest.raises(error, match=f"^{name} {message}"):
            workload.call(arguments | {name: spoil(arguments[name])})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda t: t.to("meta"), "must be on cpu like the other tensors, got meta"),
        (lambda t: t[..., 1:].contiguous(), "must have shape"),
        (lambda t: t.repeat_interleave(2, dim=-1)[..., ::2], "must be contiguous"),
    ],
)
@pytest.mark.parametrize("kind", DECODE)
def test_parameters_and_outputs_must_fit(kind, spoil, message):
    workload, arguments = valid(kind)
    for name, value in arguments.items():
        if torch.is_tensor(value) and name not in ("hidden_states", "router_logits"):
            with pytest.raises(ValueError, match=f"^{name} {message}"):
                workload.call(arguments | {name: spoil(value)})


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"top_k": 0}, ValueError, "top_k must be from 1 to 32, got 0"),
        ({"top_k": 33}, ValueError, "top_k must be from 1 to 32, got 33"),
        ({"top_k": 17}, ValueError, "top_k must be at most the 16 experts of the kept groups, got 17"),
        ({"top_k": 4.0}, TypeError, "top_k must be an int, got float"),
        ({"top_k": True}, TypeError, "top_k must be an int, got bool"),
        ({"renormalize": "no"}, TypeError, "renormalize must be a bool, got str"),
        ({"num_expert_group": 5}, ValueError, "num_expert_group must divide the 32 experts, got 5"),
        ({"topk_group": 5}, ValueError, "topk_group must be from 1 to 4, got 5"),
        ({"topk_group": None}, ValueError, "topk_group must be given"),
        ({"num_expert_group": 32, "topk_group": 8}, ValueError, "group_score must be 'max'"),
        ({"scoring_func": "tanh"}, ValueError, "scoring_func must be 'sigmoid' or 'softmax' or .*, got 'tanh'"),
        ({"group_score": "sum"}, ValueError, "group_score must be .*, got 'sum'"),
        ({"routed_scaling_factor": torch.inf}, ValueError, "routed_scaling_factor must be finite"),
        ({"routed_scaling_factor": None}, TypeError, "routed_scaling_factor must be a float"),
    ],
)
@pytest.mark.parametrize("kind", [SelectExperts, MoeFusion, MoeLayer])
def test_routing_options(kind, change, error, message):
    workload, arguments = valid(kind)
    with pytest.raises(error, match=message):
        workload.call(arguments | change)


@pytest.mark.parametrize("kind", [SelectExperts, MoeFusion, MoeLayer])
def test_numpy_scalars_mean_the_same(kind):
    workload, launches = kind(SMALL, 5), []
    scalars = {"renormalize": numpy.bool_(True), "top_k": numpy.int64(4), "routed_scaling_factor": numpy.float32(2.5)}
    for change in ({}, scalars):
        workload.call_through(workload.arguments() | change, launches.append)
    assert repr(launches[0].options) == repr(launches[1].options)


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        ("shared_w13", lambda t: None, TypeError, "shared_w13 must be a torch.Tensor"),
        ("shared_w2_scale", lambda t: None, TypeError, "shared_w2_scale must be a torch.Tensor"),
        ("shared_w2", lambda t: t[:, 1:], ValueError, "shared_w2 must have shape"),
        ("shared_w2", lambda t: t.repeat(1, 2)[:, ::2], ValueError, "shared_w2 must be contiguous"),
        ("gate_weight", lambda t: t.to("meta"), ValueError, "gate_weight must be on cpu"),
        ("expert_map", lambda t: torch.arange(31).int(), ValueError, "must cover the gate's 32 experts, got 31"),
    ],
)
def test_the_parts_of_a_layer_must_fit(name, spoil, error, message):
    workload, arguments = valid(MoeLayer)
    with pytest.raises(error, match=message):
        workload.call(arguments | {name: spoil(arguments[name])})


@pytest.mark.parametrize("compiled", [False, True])
def test_an_output_over_an_input_is_refused_however_it_is_called(compiled):
    torch.compiler.reset()
    _, arguments = valid(MoeFusion)
    op = pypto_moe.moe_fusion
    call = torch.compile(lambda a: op(**a), backend="aot_eager", fullgraph=True) if compiled else lambda a: op(**a)
    rows = torch.zeros(10, SMALL.hidden, dtype=torch.bfloat16)
    for x, out in [(rows[:5],) * 2, (rows[::2], rows[5:]), (rows[:5], rows[4:9])]:
        with pytest.raises(Exception, match=r"ffn_res must have memory of its own, but it overlaps hidden_states"):
            call(arguments | {"hidden_states": x, "ffn_res": out})


def test_an_output_beside_an_input_in_one_buffer_is_no_overlap():
    workload, arguments = valid(SelectExperts)
    buffer, launches = torch.zeros(5, 36), []
    workload.call_through(
        arguments | {"router_logits": buffer[:, :32], "topk_weights": buffer[:, 32:]}, launches.append
    )
    assert len(launches) == 1
    with pytest.raises(ValueError, match=r"topk_weights .* overlaps router_logits"):
        workload.call(arguments | {"router_logits": buffer[:, :32], "topk_weights": buffer[:, 31:35]})


def test_overlap():
    workload, arguments = valid(MoeFusion)
    rows = torch.zeros(9, SMALL.hidden, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match=r"ffn_res .* overlaps hidden_states"):
        workload.call(arguments | {"hidden_states": rows[:5], "ffn_res": rows[4:]})
    with pytest.raises(ValueError, match=r"topk_ids .* overlaps topk_weights"):
        workload.call(arguments | {"topk_ids": arguments["topk_weights"].view(torch.int32)})


@pytest.mark.parametrize(
    ("x", "w", "message"),
    [
        ((65537, 8), (4, 8), "0 to 65536 tokens, got 65537"),
        ((1, 16385), (4, 16385), "1 to 16384 columns, got 16385"),
        ((1, 0), (4, 0), "1 to 16384 columns, got 0"),
        ((1, 8), (1025, 8), r"1 to 1024 rows \(experts\), got 1025"),
    ],
)
def test_limits(x, w, message):
    with pytest.raises(ValueError, match=message):
        pypto_moe.gate(torch.empty(x), torch.empty(w))


def test_import_loads_neither_pypto_nor_torch_npu():
    code = "import sys; from pypto_moe import *; print(moe_fusion.__name__, {'pypto', 'torch_npu'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "moe_fusion set()\n"


@pytest.mark.parametrize(
    "change",
    [{"renormalize": 1}, {"top_k": 4.0}, {"w2_scale": torch.ones(256).double()}],
    ids=lambda change: next(iter(change)),
)
def test_a_good_call_does_not_excuse_a_similar_one(change):
    workload = MoeFusion(SMALL, 1)
    arguments = workload.arguments()
    workload.call_through(arguments, lambda launch: None)
    with pytest.raises(TypeError, match=next(iter(change))):
        workload.call(arguments | change)
