"""The MXFP8 shared expert. Its kernel needs the PyPTO of CANN 9.1, and all else is tested on any."""

from types import SimpleNamespace

import pytest
import torch

import pypto_moe
from pypto_moe import reference
from pypto_moe.interfaces.model.comparison import row_error
from pypto_moe.interfaces.ops.formats import has_mx
from pypto_moe.interfaces.runtime import npu
from pypto_moe.kernels import releases
from pypto_moe.kernels.chips import ASCEND_950
from pypto_moe.kernels.releases import Release
from pypto_moe.tools.workloads import LogitsAndShared, MoeFusion, SharedExpert, device, stock
from support.cases import SMALL, assert_accurate
from support.emulation import as_generated_code
from support.models import changed
from support.options import SITU

FP8 = torch.float8_e4m3fn
MODEL = changed(SMALL, intermediate=192)
needs_kernel = pytest.mark.skipif(not has_mx(ASCEND_950), reason="MXFP8 needs the PyPTO of CANN 9.1 or later")


def dequantised(values, codes):
    return values.double() * 2.0 ** (codes.mT.flatten(0, 1).repeat_interleave(32, 0).double() - 127)


def test_quantize_mx_by_hand():
    weight = torch.zeros(64, 2)
    weight[0, 0], weight[1, 0], weight[32, 0], weight[40, 1] = 500.0, 1.0625, -1.0, 3 * 2.0**-20
    values, codes = pypto_moe.quantize_mx(weight)
    assert (values.dtype, codes.dtype, codes.tolist()) == (FP8, torch.uint8, [[[127, 119], [0, 100]]])
    assert values[[0, 1, 32, 40], [0, 0, 0, 1]].tolist() == [448, 1, -256, 384]  # it saturates, and ties go to even


@pytest.mark.parametrize(
    ("weight", "message"), [(torch.ones(96, 8), "multiple of 64"), (torch.ones(64, 8) / 0, "finite")]
)
def test_quantize_mx_refuses(weight, message):
    with pytest.raises(ValueError, match=message):
        pypto_moe.quantize_mx(weight)


@pytest.mark.parametrize("rounds_up", [False, True])
def test_the_reference_is_the_stock_sequence_and_near_plain_maths(torch_npu, rounds_up):
    torch_npu.npu.get_soc_version = lambda: 260  # only a 950 has these ops
    given = SharedExpert(MODEL, 9, quant="mxfp8").arguments() | {"mx_round_up": rounds_up}
    result = reference.ffn_shared_expert_quant(**given)
    assert row_error(result, stock.golden("ffn_shared_expert_quant", given)) < 1e-3
    gate, up = (given["hidden_states"].double() @ dequantised(given["w13"], given["w13_scale"])).chunk(2, 1)
    plain = (torch.nn.functional.silu(gate) * up) @ dequantised(given["w2"], given["w2_scale"])
    assert 0.01 < row_error(result, plain) < 0.1
    assert not result.equal(reference.ffn_shared_expert_quant(**given | {"mx_round_up": not rounds_up}))


@pytest.mark.parametrize(("soc", "release"), [("910", Release.CANN_9_1), ("950", Release.WHEEL)])
def test_another_chip_or_pypto_gets_the_reason(monkeypatch, soc, release):
    monkeypatch.setenv("PYPTO_MOE_SOC", soc)
    monkeypatch.setattr(releases, "installed", lambda: release)
    workload = MoeFusion(MODEL, 3, quant="mxfp8")
    with pytest.raises(
        ValueError, match=f"needs an Ascend 950 and .* 9.1 or later, got an Ascend {soc} and PyPTO {release}"
    ):
        workload.call(workload.arguments())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda given: {"w13_scale": given["w13_scale"].float()}, "w13_scale must have dtype"),
        (lambda given: {"w2_scale": given["w2_scale"].flatten(1)}, r"w2_scale must have shape \[3, 256, 2\]"),
        (lambda given: {"w2": given["w2"][:96], "w13": given["w13"][:, :192]}, "multiples of 64"),
        (lambda given: SharedExpert(MODEL, 3).arguments() | {"mx_round_up": True}, "mx_round_up must be False"),
    ],
)
def test_bad_arguments(change, message):
    given = SharedExpert(MODEL, 3, quant="mxfp8").arguments()
    with pytest.raises((ValueError, TypeError), match=message):
        pypto_moe.ffn_shared_expert_quant(**given | change(given))


def stored(layout):
    """As vLLM-Ascend holds a shared expert: for most models, for DeepSeek-V4, and for Kimi-K3."""
    given = MoeFusion(MODEL, 3, quant="mxfp8", transposed=layout != "in by out").arguments()
    for name in ("w13", "w2") if layout != "out by in" else ():
        given[name] = pypto_moe.to_nz(given[name]) if layout == "in by out" else pypto_moe.to_nz(given[name].mT).mT
    return given


@pytest.mark.usefixtures("cann_9")
@pytest.mark.parametrize("layout", ["in by out", "out by in", "out by in, NZ"])
def test_the_launch_reads_each_stored_layout_in_place(launches, torch_npu, layout):
    torch_npu.npu.get_soc_version = lambda: 260
    given = stored(layout)
    up, down = (SimpleNamespace(weight=given[name], weight_scale=given[f"{name}_scale"]) for name in ("w13", "w2"))
    gate, shared = SimpleNamespace(weight=given["gate_weight"]), SimpleNamespace(gate_up_proj=up, down_proj=down)
    pypto_moe.moe_fusion_pto(gate, given["hidden_states"], shared, 4, True, mx_round_up=True)
    (launch,) = launches
    for name in ("w13", "w13_scale", "w2", "w2_scale"):
        assert launch.named[name].data_ptr() == given[name].data_ptr() and launch.named[name].is_contiguous()
    assert launch.named["w2_scale"].dtype == torch.float8_e8m0fnu and npu.is_nz(launch.named["w2"]) == (
        layout != "out by in"
    )
    assert (
        launch.kernel.kwargs["transposed"] == (layout != "in by out",) * 4 and launch.kernel.kwargs["format"].rounds_up
    )


@pytest.mark.usefixtures("cann_9")
def test_a_layout_that_pypto_would_take_for_nd_is_refused(torch_npu):
    torch_npu.npu.get_soc_version = lambda: 260
    given = stored("in by out")
    with pytest.raises(ValueError, match="w2 must have the ND or NZ layout, got NPU format 50"):
        pypto_moe.moe_fusion(**given | {"w2": torch_npu.npu_format_cast(given["w2"], 50)})


WIDE = changed(MODEL, hidden=2048, intermediate=1024)
KERNEL_CASES = {
    "in by out": (SharedExpert(MODEL, 19, quant="mxfp8"), {}),
    "rounded up": (SharedExpert(MODEL, 1, quant="mxfp8"), {"mx_round_up": True}),
    "out by in, gated": (MoeFusion(changed(WIDE, gated_shared=True), 16, quant="mxfp8", transposed=True), {}),
    "situ, fp16": (LogitsAndShared(changed(SITU, intermediate=64), 35, dtype=torch.float16, quant="mxfp8"), {}),
}


@needs_kernel
@pytest.mark.parametrize("cpu", ["interpreter", pytest.param("emulator", marks=pytest.mark.emulator)])
@pytest.mark.parametrize("case", KERNEL_CASES)
def test_the_kernel(monkeypatch, case, cpu):
    monkeypatch.setenv("PYPTO_MOE_SOC", "950")
    workload, changes = KERNEL_CASES[case]
    given = workload.arguments() | changes
    with as_generated_code(chip=ASCEND_950) if cpu == "emulator" else torch.no_grad():
        errors = workload.check(given, workload.call(given))
    assert_accurate(errors)
    assert errors["ffn"].value <= 1e-3


@pytest.mark.soc("950")
@pytest.mark.parametrize("transposed", [False, True])
def test_on_the_chip(chip_device, transposed):
    assert_accurate(device.check_replay(MoeFusion(WIDE, 7, quant="mxfp8", transposed=transposed), chip_device))
