"""The NPU path, down to the call of PyPTO's native launcher. CPU tensors pose as the device's."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import pypto_moe
from pypto_moe.interfaces.runtime import npu
from pypto_moe.kernels.tiling.problem import MAX_TOKENS
from pypto_moe.tools.workloads import WORKLOADS, MoeFusion, SharedExpert
from support.cases import SMALL, poisoned_outputs
from support.hf_models import small_model

STREAM = 0x5712EA


@pytest.fixture
def launches(torch_npu, monkeypatch):
    npu._redirect_output()
    import pypto

    calls = []

    def launcher(kernel, stream, tensors, definitions):
        named = {definition.name: tensor for definition, tensor in zip(definitions, tensors, strict=True)}
        from_tensor = {definition.name for definition in definitions if not definition.explicit_format}
        static = [
            (
                tensor.dtype,
                [size for size, axis in zip(tensor.shape, d.shape, strict=True) if axis is not pypto.DYNAMIC],
            )
            for d, tensor in zip(definitions, tensors, strict=True)
        ]
        variant = id(kernel.kmodule), str(static)  # the two levels of PyPTO's cache of compiled kernels
        calls.append(SimpleNamespace(**locals(), current=list(torch_npu.current)))

    monkeypatch.setattr(pypto.pypto_impl, "LaunchKernelTorch", launcher)
    monkeypatch.setattr(pypto.pypto_impl, "KernelModule", lambda kernel: object())
    monkeypatch.setattr(
        torch, "npu", SimpleNamespace(current_stream=lambda: SimpleNamespace(npu_stream=STREAM)), raising=False
    )
    monkeypatch.setattr(npu, "holds", lambda tensor: True)
    monkeypatch.setattr(npu, "_device_in_use", None)
    return calls


def test_the_launcher_gets_the_callers_memory(launches):
    workload = MoeFusion(SMALL, 5)
    arguments = workload.to_device(workload.arguments(), "cpu") | poisoned_outputs(workload, "cpu")
    workload.call(arguments)
    (launch,) = launches
    given = {"bias" if name == "e_score_bias" else name: t for name, t in arguments.items() if torch.is_tensor(t)}
    assert {n: (t.data_ptr(), t.dtype) for n, t in launch.named.items() if n != "steering"} == {
        n: (t.data_ptr(), t.dtype) for n, t in given.items()
    }
    assert launch.stream == STREAM and launch.current == [arguments["hidden_states"].device.index]
    assert launch.from_tensor == {"w13", "w2"}
    assert [npu.storage_format(launch.named[name]) for name in ("w13", "w2")] == [29, 29]
    assert launch.kernel.kwargs["routing"].factor == 2.5


@pytest.mark.parametrize("tokens", [3, 200])
@pytest.mark.parametrize("kind", WORKLOADS.values())
def test_the_host_only_allocates_and_makes_views(launches, kind, tokens):
    seen = set()

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "pypto_moe":
                with self:
                    return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs or {})
            if op.namespace == "aten" and not op.is_view:
                seen.add(op.overloadpacket.__name__)
            return op(*args, **kwargs or {})

    workload = kind(SMALL, tokens)
    arguments = workload.to_device(workload.arguments(), "cpu")
    workload.call(arguments)  # makes the constants
    with Record():
        workload.call(arguments)
    assert launches and seen <= {"empty", "new_empty", "empty_like"}


@pytest.mark.parametrize("max_tokens", [MAX_TOKENS, 600, 100])
def test_nothing_compiles_or_grows_after_warmup(launches, max_tokens):
    layer = pypto_moe.MoELayer.from_transformers(small_model("glm4_moe").model.layers[-1].mlp)
    pypto_moe.warmup(layer, torch.empty(0, 192, dtype=torch.bfloat16), max_tokens=max_tokens, tokens=[24])
    assert 24 in [len(launch.tensors[0]) for launch in launches]

    def largest_launches():
        return {launch.variant: len(launch.tensors[0]) for launch in sorted(launches, key=lambda x: len(x.tensors[0]))}

    warm = largest_launches()
    assert len({launch.variant for launch in launches if "ffn_res" in launch.named}) <= 12
    for tokens in [*range(1, 600), 1024, 1025, 2048, 10240, MAX_TOKENS]:
        if tokens <= max_tokens:
            layer(torch.empty(tokens, 192, dtype=torch.bfloat16))
    later = largest_launches()
    assert later.keys() == warm.keys()
    assert all(later[launch.variant] == warm[launch.variant] for launch in launches if "ffn_res" not in launch.named)


def test_a_part_of_an_nz_weight_is_refused(launches):
    arguments = (workload := SharedExpert(SMALL, 5)).to_device(workload.arguments(), "cpu")
    half = SharedExpert(SMALL, 5, tp=2).arguments() | {"w2": arguments["w2"][:48]}
    with pytest.raises(ValueError, match="w2 must be a whole NZ tensor"):
        workload.call(half)


def test_layouts_that_pypto_would_misread(launches, torch_npu):
    workload = SharedExpert(replace(SMALL, intermediate=88), 5)
    arguments = workload.to_device(workload.arguments(), "cpu")
    assert npu.storage_format(arguments["w13"]) == npu.storage_format(arguments["w2"]) == 2
    for name, layout, message in [
        ("w13", 29, "must be ND at shape"),
        ("w2", 3, "ND or NZ"),
        ("hidden_states", 29, "ND layout"),
    ]:
        with pytest.raises(ValueError, match=f"{name} .*{message}"):
            workload.call(arguments | {name: torch_npu.npu_format_cast(arguments[name], layout)})
    assert not launches


def test_one_device_per_process(launches, monkeypatch):
    monkeypatch.setattr(npu, "_device_in_use", torch.device("cpu", 1))
    with pytest.raises(ValueError, match="one process per NPU"):
        pypto_moe.gate(torch.ones(1, 8), torch.ones(1, 8))


@pytest.mark.parametrize(("version", "soc"), [(220, "910"), (253, "910"), (260, "950")])
def test_soc(torch_npu, version, soc):
    torch_npu.npu.get_soc_version = lambda: version
    assert npu.soc() == soc


def test_unsupported_soc(torch_npu):
    torch_npu.npu.get_soc_version = lambda: 202
    with pytest.raises(pypto_moe.KernelError, match="SoC version 202"):
        npu.soc()
