"""The NPU path, down to the call of PyPTO's native launcher. CPU tensors pose as the device's."""

import re
import traceback

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

import pypto_moe
from pypto_moe.interfaces.ops import strides
from pypto_moe.interfaces.runtime import npu
from pypto_moe.interfaces.runtime.npu import launcher, padding
from pypto_moe.kernels import releases
from pypto_moe.kernels.chips import ASCEND_910, ASCEND_950
from pypto_moe.kernels.releases import Release
from pypto_moe.kernels.tiling.problem import MAX_TOKENS
from pypto_moe.tools.workloads import WORKLOADS, FusedExperts, GroupedMatmul, MoeFusion, MoeLayer, SharedExpert
from support import hf_blocks, stand_in
from support.cases import SMALL, poisoned_outputs
from support.hf_models import small_model
from support.launcher import STREAM
from support.models import changed

pytestmark = pytest.mark.quick


def test_the_launcher_gets_the_callers_memory(launches):
    workload = MoeFusion(SMALL, 5)
    arguments = workload.to_device(workload.arguments(), "cpu") | poisoned_outputs(workload, "cpu")
    workload.call(arguments)
    (launch,) = launches
    given = {"bias" if name == "e_score_bias" else name: t for name, t in arguments.items() if torch.is_tensor(t)}
    assert {
        n: (t.data_ptr(), t.dtype) for n, t in launch.named.items() if n != "dummy_value" and t.dtype != torch.int16
    } == {n: (t.data_ptr(), t.dtype) for n, t in given.items()}
    assert launch.stream == STREAM and launch.current == [arguments["hidden_states"].device.index]
    assert launch.from_tensor == {"gate_weight", "w13", "w2"}
    assert [npu.storage_format(launch.named[name]) for name in ("w13", "w2")] == [29, 29]
    assert launch.kernel.kwargs["routing"].factor == 2.5


@pytest.mark.usefixtures("each_version")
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
    with Record():
        workload.call(arguments)
    # Where `moe_layer` is several launches, as in any eager call, it adds the shared expert's result to the routed sum.
    others = {GroupedMatmul: {"copy_"} if padding.is_needed() else set(), MoeLayer: {"add_"}}.get(kind, set())
    assert launches and seen - {"empty", "new_empty", "empty_like"} == others


@pytest.mark.parametrize(("tokens", "rows"), [(3, 16), (16, 16), (17, 32)])
def test_what_pypto_loads_in_whole_tiles_has_room(launches, torch_npu, monkeypatch, tokens, rows):
    monkeypatch.setattr(releases, "installed", lambda: Release.WHEEL)
    workload = MoeFusion(changed(SMALL, intermediate=88), tokens, gate_dtype=torch.bfloat16)
    arguments = workload.to_device(workload.arguments(), "cpu")
    with torch_npu.capturing():
        workload.call(arguments)
    x, w2 = launches[0].named["hidden_states"], launches[0].named["w2"]
    assert torch.equal(x, arguments["hidden_states"]) and x.untyped_storage().nbytes() == rows * SMALL.hidden * 2
    assert (x.data_ptr() == arguments["hidden_states"].data_ptr()) == (tokens == rows)
    assert w2.data_ptr() == arguments["w2"].data_ptr() and w2.untyped_storage().nbytes() == 96 * SMALL.hidden


@pytest.mark.usefixtures("each_version")
@pytest.mark.parametrize("max_tokens", [MAX_TOKENS, 600, 100])
def test_nothing_compiles_or_grows_after_warmup(launches, max_tokens):
    layer = pypto_moe.MoELayer.from_transformers(small_model("glm4_moe").model.layers[-1].mlp)
    pypto_moe.warmup(layer, torch.empty(0, 192, dtype=torch.bfloat16), max_tokens=max_tokens, tokens=[24])
    assert 24 in [len(launch.tensors[0]) for launch in launches]
    warm = set(launches.compiled)
    assert len({launch.variant for launch in launches if "ffn_res" in launch.named}) <= 3
    for tokens in [*range(1, 600), 1024, 1025, 2048, 10240, MAX_TOKENS]:
        if tokens <= max_tokens:
            layer(torch.empty(tokens, 192, dtype=torch.bfloat16))
    assert set(launches.compiled) == warm and launches.freed_in_use == []


@pytest.mark.parametrize("wrap", [lambda layer: layer, lambda layer: torch.compile(layer, backend="eager")])
def test_warmup_of_a_layer_that_routes_by_token_id(launches, wrap):
    layer = pypto_moe.MoELayer.from_transformers(hf_blocks.build(hf_blocks.named("deepseek_v4"), layer_idx=0))
    x = torch.empty(20, 64, dtype=torch.bfloat16)
    pypto_moe.warmup(wrap(layer), x, max_tokens=20)
    warm = set(launches.compiled)
    for dtype in (torch.int32, torch.int64):
        layer(x, torch.zeros(20, dtype=dtype))
    assert warm and set(launches.compiled) == warm


def test_warmup_of_a_function_that_is_compiled_for_each_size(launches):
    torch.compiler.reset()
    weight, backend = torch.ones(8, 64), CompileCounterWithBackend("eager")
    gate = torch.compile(lambda x: pypto_moe.gate(x, weight), backend=backend, dynamic=False, fullgraph=True)
    pypto_moe.warmup(gate, weight, tokens=range(1, 13))
    warm = set(launches.compiled)
    with torch.no_grad():
        gate(torch.ones(12, 64))
    pypto_moe.gate(torch.ones(700, 64), weight)
    assert backend.frame_count == 12 and set(launches.compiled) == warm


VIEWS = {
    "whole": lambda w: w,
    "from flat": lambda w: w.flatten().clone().view(w.shape),
    "merged": lambda w: w.view(-1, 128),
    "split": lambda w: w.view(8, 32, 128),
    "narrower": lambda w: w.view(4, 128, 64),
    "one expert": lambda w: w[2],
    "first experts": lambda w: w[:2],
    "rows": lambda w: w[1, 16:48],
    "columns": lambda w: w[..., 32:96],
    "transposed": lambda w: w.mT,
    "too few rows for NZ": lambda w: w[1, :8],
}


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16])
@pytest.mark.parametrize("base", ["ND", "NZ"])
@pytest.mark.parametrize("view", VIEWS)
def test_to_nz_of_any_view(launches, view, base, dtype):
    weight = torch.randint(-127, 128, (4, 64, 128)).to(dtype)
    result = pypto_moe.to_nz(VIEWS[view](pypto_moe.to_nz(weight) if base == "NZ" else weight))
    assert npu.storage_format(result) == (2 if view == "too few rows for NZ" else 29)
    assert torch.equal(stand_in.as_the_cube_reads(strides.weight("w", result)), VIEWS[view](weight))


def test_the_launcher_gets_a_reshaped_weight_tiled_for_its_own_shape(launches):
    workload = FusedExperts(SMALL, 3)
    arguments = workload.arguments()
    stacked = arguments["w13"].flatten(0, 1).clone()
    workload.call(arguments | {"w13": pypto_moe.to_nz(stacked.view_as(arguments["w13"]))})
    assert torch.equal(stand_in.as_the_cube_reads(launches[-1].named["w13"]), arguments["w13"])
    with pytest.raises(ValueError, match="w13 must be a whole NZ tensor, got a reshape"):
        workload.call(arguments | {"w13": pypto_moe.to_nz(stacked).view_as(arguments["w13"])})


def test_a_part_of_an_nz_weight_is_refused(launches):
    arguments = (workload := SharedExpert(SMALL, 5)).to_device(workload.arguments(), "cpu")
    half = SharedExpert(SMALL, 5, tp=2).arguments() | {"w2": arguments["w2"][:48]}
    with pytest.raises(ValueError, match="w2 must be a whole NZ tensor"):
        workload.call(half)


def test_layouts_that_pypto_would_misread(launches, torch_npu):
    workload = SharedExpert(changed(SMALL, intermediate=88), 5)
    arguments = workload.to_device(workload.arguments(), "cpu")
    assert npu.storage_format(arguments["w13"]) == npu.storage_format(arguments["w2"]) == 2
    torch_npu.npu.config.allow_internal_format = True
    for name, layout, message in [
        ("w13", 29, "must be ND at shape"),
        ("w2", 3, "ND or NZ"),
        ("hidden_states", 29, "ND layout"),
    ]:
        with pytest.raises(ValueError, match=f"{name} .*{message}"):
            workload.call(arguments | {name: torch_npu.npu_format_cast(arguments[name].clone(), layout)})
    assert not launches


def test_an_nz_gate_is_read_in_place(launches):
    arguments = (workload := MoeFusion(SMALL, 5, gate_dtype=torch.bfloat16)).arguments()
    gate_weight = pypto_moe.to_nz(arguments["gate_weight"])
    workload.call(arguments | {"gate_weight": gate_weight})
    assert launches[0].named["gate_weight"] is gate_weight or launches[0].named["gate_weight"].is_set_to(gate_weight)
    with pytest.raises(ValueError, match="gate_weight must have the ND layout"):
        pypto_moe.gate(arguments["hidden_states"].half(), gate_weight)


def test_one_device_per_process(launches, monkeypatch):
    monkeypatch.setattr(launcher, "_device_in_use", torch.device("cpu", 1))
    with pytest.raises(ValueError, match="one process per NPU"):
        pypto_moe.gate(torch.ones(1, 8), torch.ones(1, 8))


@pytest.mark.parametrize(("version", "chip"), [(220, ASCEND_910), (253, ASCEND_910), (260, ASCEND_950)])
def test_soc(torch_npu, version, chip):
    torch_npu.npu.get_soc_version = lambda: version
    assert npu.chip() == chip


def test_unsupported_soc(torch_npu):
    torch_npu.npu.get_soc_version = lambda: 202
    with pytest.raises(pypto_moe.KernelError, match="SoC version 202"):
        npu.chip()


def test_a_call_reaches_pypto_through_at_most_six_frames_of_ours(launches, monkeypatch):
    stacks = []
    monkeypatch.setattr(type(launches), "append", lambda self, launch: stacks.append(traceback.extract_stack()))
    pypto_moe.moe_fusion(**MoeFusion(SMALL, 5).arguments())
    (stack,) = stacks
    ours = [frame.name for frame in stack if re.search(r"(?<!tests)/interfaces/", frame.filename)]
    assert "moe_fusion" in ours and len(ours) <= 6, ours
