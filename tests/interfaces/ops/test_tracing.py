"""The ops under torch.compile, make_fx and opcheck."""

import subprocess
import sys

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import pypto_moe
from pypto_moe.interfaces.runtime import dispatch
from pypto_moe.tools.workloads import WORKLOADS, MoeFusion, MoeLayer
from support.cases import DECODE, SMALL, assert_identical, poisoned_outputs

EVERY_OP = pytest.mark.parametrize("kind", WORKLOADS.values())
PER_TOKEN = {"hidden_states", "router_logits", "topk_weights", "topk_ids"}
PER_TOKEN |= {"x", "pertoken_scale", "logit", "row_index", "shared_input"}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def prepared(kind, tokens, device):
    workload = kind(SMALL, tokens)
    return workload, workload.to_device(workload.arguments(), device)


@pytest.mark.parametrize("kind", DECODE)
def test_compile_keeps_a_launch_whose_result_is_unused(device, kind):
    workload, arguments = prepared(kind, 5, device)
    op, outputs = getattr(pypto_moe, kind.op), poisoned_outputs(workload, device)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def write(arguments):
        op(**arguments)

    write(arguments | outputs)
    assert_identical(tuple(outputs.values()), workload.call(arguments))


@EVERY_OP
def test_dynamic_shapes_compile_once(device, kind):
    op, backend = getattr(pypto_moe, kind.op), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda arguments: op(**arguments), backend=backend, fullgraph=True, dynamic=True)
    frames = []
    for tokens in (5, 19, 70):
        workload, arguments = prepared(kind, tokens, device)
        assert_identical(compiled(arguments), workload.call(arguments))
        frames.append(backend.frame_count)
    assert frames[0] == frames[-1]


def test_inductor_with_column_slices():
    _, arguments = prepared(MoeFusion, 5, "cpu")

    def model(x):
        ids = torch.full((len(x), 6), 32, dtype=torch.int32)
        weights, _, ffn = pypto_moe.moe_fusion(**arguments | {"hidden_states": x * 2, "topk_ids": ids[:, 1:5]})
        return weights, ids, ffn

    x = arguments["hidden_states"]
    assert_identical(torch.compile(model, fullgraph=True)(x), model(x))


def test_first_use_may_be_inside_a_compiled_function():
    code = """import torch, pypto_moe
compiled = torch.compile(lambda x: pypto_moe.gate(x, x), backend="aot_eager", fullgraph=True)
print(compiled(torch.ones(1, 8)).item())"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "8.0\n"


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
@pytest.mark.parametrize("kind", DECODE)
def test_make_fx_keeps_the_launch(device, kind, mode):
    workload, arguments = prepared(kind, 5, device)
    tensors = {name: value for name, value in arguments.items() if torch.is_tensor(value)}
    graph = make_fx(lambda given: workload.call(arguments | given), tracing_mode=mode)(
        tensors | poisoned_outputs(workload, device)
    )
    outputs = poisoned_outputs(workload, device)
    graph(tensors | outputs)
    assert_identical(tuple(outputs.values()), workload.call(arguments))


@EVERY_OP
def test_opcheck(device, kind):
    calls = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if op.namespace == "pypto_moe":
                calls.append((op, args, kwargs))
            return result

    workload = kind(SMALL, 5)
    arguments = workload.to_device(workload.arguments(), device, nz=False)
    with Record():
        workload.call(arguments)
    (call,) = calls
    assert set(torch.library.opcheck(*call).values()) == {"SUCCESS"}


@EVERY_OP
def test_a_size_that_is_not_known_while_tracing(device, kind):
    op, backend = getattr(pypto_moe, kind.op), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda arguments: op(**arguments), backend=backend, fullgraph=True)
    for tokens in (7, 1):
        workload, arguments = prepared(kind, tokens, device)
        arguments |= {"output_bs": 9} if "output_bs" in arguments else {}
        for name in PER_TOKEN & arguments.keys():
            torch._dynamo.decorators.mark_unbacked(arguments[name], 0)
        assert_identical(compiled(arguments), workload.call(arguments))
    assert backend.frame_count == 1


@EVERY_OP
def test_an_op_may_be_compiled_itself(kind):
    backend, launches = CompileCounterWithBackend("aot_eager"), []
    compiled = torch.compile(getattr(pypto_moe, kind.op), backend=backend, fullgraph=True)
    for tokens in (7, 1):
        _, arguments = prepared(kind, tokens, "cpu")
        arguments |= {"output_bs": 9} if "output_bs" in arguments else {}
        for name in PER_TOKEN & arguments.keys():
            torch._dynamo.decorators.mark_unbacked(arguments[name], 0)
        with dispatch.intercept(launches.append):
            compiled(**arguments)
    assert backend.frame_count == 1 and len(launches) >= 2


def test_an_exported_layer_gives_the_same_result():
    workload, arguments = prepared(MoeLayer, 5, "cpu")

    class Layer(torch.nn.Module):
        def forward(self, x):
            return workload.call(arguments | {"hidden_states": x})

    x = arguments["hidden_states"]
    assert_identical(torch.export.export(Layer(), (x,)).module()(-x), Layer()(-x))


@pytest.mark.parametrize("imports", ["torch, pypto_moe", "pypto_moe, torch"])
def test_an_exported_program_loads_after_a_bare_import(imports, tmp_path):
    class Router(torch.nn.Module):
        def forward(self, x):
            return pypto_moe.select_experts(pypto_moe.gate(x, x), 2, True)

    torch.export.save(torch.export.export(Router(), (torch.ones(4, 8),)), path := tmp_path / "router.pt2")
    code = f"import {imports}; print(torch.export.load({str(path)!r}).graph)"
    assert "pypto_moe.select_experts" in subprocess.check_output([sys.executable, "-c", code], text=True)
