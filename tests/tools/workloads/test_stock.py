"""The stock sequences: as goldens they compute what we do, and as rivals they launch what vLLM-Ascend does."""

import sys
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pypto_moe import reference
from pypto_moe.interfaces.runtime import npu
from pypto_moe.kernels.chips import ASCEND_910
from pypto_moe.tools.common import options
from pypto_moe.tools.common.presets import PRESETS
from pypto_moe.tools.verify import variants, verification
from pypto_moe.tools.workloads import (
    WORKLOADS,
    FusedExperts,
    GroupedMatmul,
    LogitsAndShared,
    MoeFusion,
    MoeLayer,
    SelectExperts,
    SharedExpert,
    accuracy,
    device,
    stock,
    timing,
    vllm_kernels,
)
from pypto_moe.tools.workloads.rivals import rival_of
from support import stand_in
from support import vllm_kernels as vllm_stand_in
from support.cases import SMALL, assert_identical
from support.models import changed
from support.options import BF16, FP16, GATED, HASHED, LIMITED, PLAIN, ROUTED, SITU

pytestmark = [pytest.mark.any_pypto, pytest.mark.quick]

ALIGNED = changed(PLAIN, intermediate=64)
CLAMPED = changed(ALIGNED, swiglu_limit=0.7)
LIKE_V4 = changed(CLAMPED, scoring="sqrtsoftplus")


def on_chip(torch_npu, soc, cores):
    torch_npu.npu.get_soc_version = lambda: {"910": 220, "950": 260}[soc]
    torch_npu.npu.get_device_properties = lambda index: SimpleNamespace(cube_core_num=cores)


@pytest.fixture
def with_vllm(monkeypatch):
    vllm_stand_in.install(monkeypatch)


@pytest.fixture
def without_vllm(monkeypatch):
    monkeypatch.setattr(vllm_kernels, "library", lambda: None)


def assert_right(workload, on_host, result):
    errors = workload.check(on_host, result)
    assert errors
    for name, (error, tolerance) in errors.items():
        assert error <= (accuracy.STOCK_FFN_TOLERANCE if tolerance == accuracy.FFN_TOLERANCE else tolerance), name


def launched(rival):
    """The names of the ops that compute something, in order. Those of vLLM-Ascend start with "vllm."."""
    names, arguments = [], rival.arguments()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if not op.is_view:
                names.append("vllm." * op.namespace.startswith("vllm") + op.overloadpacket.__name__)
            return op(*args, **kwargs or {})

    with Recorder():
        rival.call(arguments)
    return names


STOCK_FORMS = {
    **{
        f"{name} {quant}": MoeFusion(model, 7, 8, quant=quant)
        for name, model in PRESETS.items()
        for quant in ("w8a8", "none")
    },
    "bf16 gate": MoeFusion(PLAIN, 7, gate_dtype=BF16),
    "fp16": MoeFusion(PLAIN, 7, dtype=FP16),
    "limited and gated": MoeFusion(GATED, 7),
    "hashed": MoeFusion(HASHED, 7),
    "not renormalised": MoeFusion(changed(PLAIN, renormalize=False), 7),
    "groups by their best": MoeFusion(changed(SMALL, has_bias=False), 7),
    "groups of two": MoeFusion(changed(SMALL, groups=16, kept_groups=4), 7),
    "gelu": MoeFusion(changed(PLAIN, activation="gelu"), 7),
    "no top-k": LogitsAndShared(LIMITED, 7),
    "logits alone": LogitsAndShared(changed(PLAIN, shared_experts=0), 7),
    "routed": FusedExperts(changed(SMALL, intermediate=64), 7, ep=2),
    "routed, limited": FusedExperts(ROUTED, 7),
    "routed, 16-bit": FusedExperts(SMALL, 7, ep=2, quant="none"),
    "layer": MoeLayer(SMALL, 7, ep=2),
}


def assert_stock_computes_the_same(workload, target):
    on_host, rival = workload.arguments(), rival_of(workload)
    assert_right(workload, on_host, stock.golden(workload.op, workload.to_device(on_host, target)))
    rival.call(rival.workload.to_device(rival.arguments(), target))


@pytest.mark.parametrize("form", STOCK_FORMS)
def test_the_stock_sequence_computes_the_same(npu_device, form):
    assert_stock_computes_the_same(STOCK_FORMS[form], npu_device)


ON_A_950 = [pytest.mark.soc("950"), pytest.mark.sweep]


@pytest.mark.parametrize("npu_device", ["stand-in", pytest.param("npu", marks=ON_A_950)], indirect=True)
@pytest.mark.parametrize("quant", ["mxfp8", "w8a8", "none"])
def test_the_stock_sequence_of_a_950_computes_the_same(npu_device, quant):
    if npu_device.type == "cpu":
        on_chip(npu.backend(), "950", 28)
    assert_stock_computes_the_same(MoeFusion(changed(GATED, intermediate=64), 7, quant=quant), npu_device)


def test_the_rival_ranks_groups_as_vllm_ascend_does(torch_npu):
    rival = rival_of(MoeFusion(changed(SMALL, has_bias=False), 64))
    ids, arguments = rival.call(rival.arguments())[1], rival.workload.arguments()
    assert ids.equal(reference.moe_fusion(**arguments | {"group_score": "top2_sum"})[1])
    assert not ids.equal(reference.moe_fusion(**arguments)[1])


@pytest.mark.parametrize("cores", [20, 24, 28, 32])
@pytest.mark.parametrize(
    ("soc", "activation"),
    [("910", "npu_clipped_swiglu"), ("950", "clamp clamp mul sigmoid mul add mul")],  # as in its device_op.py
)
def test_the_rivals_ops_do_not_depend_on_the_number_of_cores(torch_npu, without_vllm, soc, activation, cores):
    on_chip(torch_npu, soc, cores)
    half = "npu_dynamic_quant npu_quant_matmul"
    wanted = f"mm {half} {activation} {half} npu_moe_gating_top_k"
    assert launched(rival_of(MoeFusion(LIMITED, 7, gate_dtype=BF16))) == wanted.split()


@pytest.mark.parametrize(
    ("workload", "gate"),
    [
        (MoeFusion(ALIGNED, 7, gate_dtype=BF16), "mm"),
        (MoeFusion(ALIGNED, 7), "_to_copy mm"),
        (MoeFusion(ALIGNED, 7, dtype=FP16, gate_dtype=BF16), "_to_copy mm"),
        (MoeFusion(changed(ALIGNED, renormalize=False), 7, gate_dtype=BF16), "mm"),
        (MoeFusion(ALIGNED, 7, gate_dtype=BF16, quant="widened"), "mm"),
    ],
)
def test_the_rival_casts_no_weight_and_has_one_op_for_each_step(torch_npu, without_vllm, workload, gate):
    shared = "npu_dynamic_quant npu_quant_matmul npu_dequant_swiglu_quant npu_quant_matmul"
    rival = rival_of(workload)
    assert launched(rival) == f"{gate} {shared} npu_moe_gating_top_k".split()
    assert rival.missing == rival.caveats == []


TOP_K, SWIGLU = "moe_gating_top_k_hash", "npu_dequant_swiglu_quant"
GROUPED = "grouped_matmul_swiglu_quant_weight_nz"
FASTER = {
    "sqrtsoftplus": (SelectExperts(changed(SMALL, scoring="sqrtsoftplus"), 7), "910", [TOP_K]),
    "hashed": (SelectExperts(HASHED, 7), "950", [TOP_K]),
    "clamped": (SharedExpert(CLAMPED, 7), "910", [SWIGLU]),
    "clamped on a 950": (SharedExpert(CLAMPED, 7), "950", [SWIGLU]),
    "alpha and beta": (SharedExpert(changed(GATED, intermediate=64), 7), "910", [SWIGLU]),
    "situ": (SharedExpert(SITU, 7), "910", ["dequant_situ_quant"]),
    "situ, one beta": (SharedExpert(changed(SITU, situ_linear_beta=None), 7), "910", ["dequant_situ_quant"]),
    "mxfp8": (SharedExpert(CLAMPED, 7, quant="mxfp8"), "950", ["npu_swiglu_group_quant"]),
    "routed": (FusedExperts(SMALL, 7, ep=2), "910", [GROUPED]),
    "routed, alpha and beta": (FusedExperts(changed(ROUTED, intermediate=64), 7), "910", [SWIGLU]),
    "layer": (MoeLayer(LIKE_V4, 7), "910", [SWIGLU, TOP_K, GROUPED]),
    "a multiple of 32": (SharedExpert(changed(PLAIN, intermediate=96), 7), "910", [SWIGLU]),
    "deepseek-v4.1-flash": (SharedExpert(PRESETS["deepseek-v4.1-flash"], 7, 8), "910", [SWIGLU]),
    "too narrow to fuse": (SharedExpert(changed(LIMITED, intermediate=32), 7), "910", []),
    "no multiple of 32": (SharedExpert(changed(LIMITED, intermediate=80), 7), "910", []),
    "16-bit": (MoeLayer(CLAMPED, 7, quant="none"), "910", []),
}


@pytest.mark.parametrize("case", FASTER)
def test_the_rival_uses_vllm_ascends_kernels(torch_npu, with_vllm, case):
    workload, soc, kernels = FASTER[case]
    on_chip(torch_npu, soc, 20)
    rival = rival_of(workload)
    assert [name.removeprefix("vllm.") for name in launched(rival) if name.startswith("vllm.")] == kernels
    assert rival.vllm_kernels == kernels and rival.missing == []
    assert_right(workload, workload.arguments(), rival.call(rival.arguments()))


@pytest.mark.sweep
@pytest.mark.soc("910", "950")
@pytest.mark.parametrize("case", [case for case in FASTER if case != "mxfp8"])
def test_the_rival_is_right_on_the_chip(chip_device, case):
    vllm_kernels.announce()
    rival = rival_of(FASTER[case][0])
    result = rival.call(rival.workload.to_device(rival.arguments(), chip_device))
    assert_right(rival.workload, rival.workload.arguments(), result)


@pytest.mark.parametrize("case", FASTER)
def test_without_them_it_names_what_it_lacks(torch_npu, without_vllm, case):
    workload, soc, kernels = FASTER[case]
    on_chip(torch_npu, soc, 20)
    rival = rival_of(workload)
    assert [phrase.split()[0] for phrase in rival.missing] == kernels and rival.vllm_kernels == []
    assert all(f"that has {name}." in text for name, text in zip(kernels, rival.caveats, strict=True))
    assert_right(workload, workload.arguments(), rival.call(rival.arguments()))


@pytest.mark.parametrize(
    ("workload", "soc"),
    [
        (FusedExperts(SMALL, 7), "950"),
        (FusedExperts(changed(SMALL, intermediate=88), 7), "910"),
        (SharedExpert(SITU, 7), "950"),
        (MoeLayer(changed(ALIGNED, gated_shared=True), 7, quant="none"), "910"),
        (SharedExpert(changed(LIMITED, intermediate=64), 7), "950"),
        (SharedExpert(changed(LIMITED, intermediate=64), 7, quant="mxfp8"), "950"),
    ],
)
def test_a_kernel_that_we_cannot_call_is_still_missing(torch_npu, with_vllm, workload, soc):
    on_chip(torch_npu, soc, 28)
    rival = rival_of(workload)
    assert len(rival.missing) == 1 and "We cannot call" in rival.caveats[0]
    assert not any(name.startswith("vllm.") for name in launched(rival))


def test_a_gated_shared_expert_that_is_cut_has_no_faster_kernel(torch_npu, with_vllm):
    assert not rival_of(MoeLayer(changed(ALIGNED, gated_shared=True), 7, tp=2, quant="none")).missing


@pytest.mark.parametrize("soc", ["910", "950"])
def test_only_a_910_takes_absolute_places_before_it_combines(torch_npu, without_vllm, soc):
    on_chip(torch_npu, soc, 24)
    rival = rival_of(workload := FusedExperts(SMALL, 7, ep=2, quant="none"))
    assert ("abs" in launched(rival)) == (soc == "910")
    assert_right(workload, workload.arguments(), rival.call(rival.arguments()))


def test_the_plain_torch_activation_of_a_950_is_right(torch_npu, without_vllm):
    on_chip(torch_npu, "950", 28)
    rival = rival_of(workload := SharedExpert(LIMITED, 7, quant="none"))
    assert_right(workload, workload.arguments(), rival.call(rival.arguments()))


def test_a_golden_uses_none_of_them(torch_npu, monkeypatch):
    monkeypatch.setattr(vllm_kernels, "library", lambda: pytest.fail("the golden asked for vLLM-Ascend"))
    arguments = (workload := MoeLayer(LIKE_V4, 7)).arguments()
    assert_right(workload, arguments, stock.golden(workload.op, arguments))


@pytest.fixture
def vllm_package(tmp_path, monkeypatch):
    """Installs a `vllm_ascend` whose `utils` has this source."""

    def install(source):
        (tmp_path / "vllm_ascend").mkdir()
        (tmp_path / "vllm_ascend/__init__.py").touch()
        (tmp_path / "vllm_ascend/utils.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        vllm_kernels.library.cache_clear()

    yield install
    vllm_kernels.library.cache_clear()
    for name in ("vllm_ascend", "vllm_ascend.utils"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("source", "is_found", "is_logged"),
    [
        ("enable_custom_op = lambda: True", True, False),
        ("enable_custom_op = lambda: False", False, False),
        ("raise OSError('libcust_opapi.so is gone')", False, True),
    ],
)
def test_the_kernels_come_from_the_installed_package(
    torch_npu, vllm_package, monkeypatch, caplog, source, is_found, is_logged
):
    """This release has the top-k, and lacks the activation."""
    monkeypatch.setattr(torch.ops, "_C_ascend", SimpleNamespace(moe_gating_top_k_hash=print))
    vllm_package(source)
    rival = rival_of(MoeFusion(LIKE_V4, 7))
    assert rival.vllm_kernels == [TOP_K] * is_found and len(rival.missing) == 2 - is_found
    assert ("libcust_opapi.so is gone" in caplog.text) == is_logged


def test_what_vllm_logs_stays_out_of_our_output(vllm_package, capsys):
    """It logs to the stdout that it finds when it is imported, where `bench --json` must print nothing else."""
    vllm_package(
        "import sys\nstream = sys.stdout\nbootstrap_custom_op_env = lambda: None\n"
        "enable_custom_op = lambda: print('WARNING Failed to register custom ops', file=stream)"
    )
    vllm_kernels.announce()
    vllm_kernels.library()
    out, err = capsys.readouterr()
    assert not out and "Failed to register" in err


@pytest.mark.parametrize(
    ("arguments", "times_stock"),
    [("run", True), ("bench", True), ("tune", False), ("run --checkpoint a --layer 0", False)],
)
def test_only_a_command_that_times_the_stock_ops_imports_vllm(command, monkeypatch, arguments, times_stock):
    def stop(*_, times_stock=True):
        raise ValueError(f"{times_stock=}")

    monkeypatch.setattr(options, "target", stop)
    assert f"{times_stock=}" in command(*arguments.split()).err


@pytest.mark.parametrize("times_stock", [True, False])
def test_cann_is_told_of_them_before_the_device_is_opened(torch_npu, monkeypatch, times_stock):
    steps = []
    monkeypatch.setattr(npu, "is_expected", lambda: True)
    monkeypatch.setattr(npu, "why_unreachable", lambda: None)
    monkeypatch.setattr(vllm_kernels, "announce", lambda: steps.append("announce"))
    monkeypatch.setattr(device, "find", lambda index: steps.append("open"))
    options.target(None, None, times_stock=times_stock)
    assert steps == ["announce"] * times_stock + ["open"]


def test_the_rival_without_its_shared_expert(torch_npu, without_vllm):
    whole = rival_of(MoeFusion(changed(CLAMPED, gated_shared=True), 7, gate_dtype=BF16))
    rest = whole.without_shared_expert()
    assert launched(rest) == ["mm", "npu_moe_gating_top_k"] and whole.missing and not rest.missing
    assert_identical(rest.call(rest.arguments())[:2], whole.call(whole.arguments())[:2])
    layer = rival_of(MoeLayer(ALIGNED, 7))
    assert "npu_quant_matmul" in set(launched(layer)) - set(launched(layer.without_shared_expert()))
    for workload in (rest.workload, SharedExpert(PLAIN, 7), FusedExperts(PLAIN, 7), SelectExperts(PLAIN, 7)):
        assert rival_of(workload).without_shared_expert() is None


def test_the_stock_op_is_timed_on_its_own_int4_layout():
    forms = [GroupedMatmul(SMALL, 3, quant=quant).for_stock() for quant in GroupedMatmul.quants]
    assert [form.arguments()["w"].dtype for form in forms] == [torch.int8, torch.int32, torch.int32]


@pytest.mark.parametrize(
    ("workload", "no_rival", "no_golden"),
    [
        (MoeLayer(SMALL, 3, quant="widened"), "", ""),
        (GroupedMatmul(SMALL, 3), "", ""),
        (GroupedMatmul(changed(SMALL, hidden=128), 3), "n = 128", "n = 128"),
        (GroupedMatmul(SMALL, 3, quant="w4a8"), "int4 weights", "int4 weights"),
        (GroupedMatmul(changed(SMALL, hidden=7168, intermediate=2048), 3, quant="w4a8"), "", "A8W4"),
        (FusedExperts(SMALL, 3, quant="fp8"), "--quant fp8", "--quant fp8"),
        (SelectExperts(SMALL, 3), "", ""),
        (SelectExperts(HASHED, 3), "", "sqrtsoftplus"),
        (SelectExperts(changed(SMALL, renormalize=False), 3), "", "renormalises"),
        (SelectExperts(changed(SMALL, groups=16, kept_groups=4), 3), "", "16 groups of 2"),
        (SelectExperts(changed(SMALL, experts=512, groups=128, kept_groups=4), 3), "", "128 groups of 4"),
    ],
)
def test_the_sizes_decide_whether_there_is_a_rival_and_a_golden(workload, no_rival, no_golden):
    for cause, wanted in ((workload.why_no_rival, no_rival), (workload.why_no_golden, no_golden)):
        assert wanted in cause if wanted else cause is None
    if no_rival:
        with pytest.raises(ValueError, match=no_rival):
            rival_of(workload)


def test_a_golden_that_should_run_and_fails_is_a_failure(torch_npu, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("error code is 561103")

    workload = SelectExperts(SMALL, 3)
    monkeypatch.setattr(SelectExperts, "call", lambda self, arguments: reference.select_experts(**arguments))
    torch_npu.npu_moe_gating_top_k = fail
    failures = verification.on_device(workload, torch.device("cpu")).failures
    assert (
        failures and "torch_npu should take this select_experts call, and failed: error code is 561103" in failures[0]
    )


def test_verify_says_why_it_has_no_golden(command, monkeypatch):
    monkeypatch.setattr(options, "target", lambda *_, **__: (torch.device("cpu", 0), ASCEND_910))
    monkeypatch.setattr(variants.verification, "before_device", lambda *_: verification.Verdict())
    monkeypatch.setattr(variants.verification, "in_own_process", lambda *_: verification.Verdict())
    for model, is_said in (("deepseek-v4-flash", True), ("glm-4.5", False)):
        done = command("verify", "--op", "select_experts", "--model", model, "--tokens", 3)
        assert done.status == 0 and ("Compared with the reference alone: torch_npu" in done.out) == is_said


def two_copies(workload):
    call = timing.rotating(workload, workload.arguments(), torch.device("cpu"), lambda arguments: arguments)
    return call(), call()


@pytest.mark.parametrize("kind", WORKLOADS.values())
def test_a_copy_has_its_own_weights_and_the_same_tokens(torch_npu, kind):
    arguments, copy = two_copies(workload := kind(changed(SMALL, gated_shared=True), 3))
    tensors = {name: value for name, value in arguments.items() if torch.is_tensor(value)}
    assert all(copy[name].equal(value) for name, value in tensors.items())
    own = {name for name, value in tensors.items() if copy[name].data_ptr() != value.data_ptr()}
    per_call = {"hidden_states", "router_logits", "topk_weights", "topk_ids", "e_score_bias", "e_score_correction_bias"}
    per_call |= {"x", "group_list", "pertoken_scale", "logit", "row_index", "shared_input"}
    assert own == tensors.keys() - per_call
    assert workload.held_bytes(arguments) == sum(tensors[name].nbytes for name in own)


def test_a_copy_keeps_the_layout(torch_npu):
    assert two_copies(SharedExpert(SMALL, 3, quant="none", transposed=True))[1]["w2"].mT.is_contiguous()


def test_a_copy_is_nz_and_no_clone_of_nz(torch_npu, monkeypatch):
    """On a 950, torch_npu's `clone` and `copy_` refuse an internal format."""

    def clone(tensor, **keywords):
        assert npu.storage_format(tensor) != stand_in.NZ
        return torch.clone(tensor, **keywords)

    monkeypatch.setattr(npu, "holds", lambda tensor: True)
    monkeypatch.setattr(torch.Tensor, "clone", clone)
    first, second = (copy["w2"] for copy in two_copies(SharedExpert(SMALL, 3)))
    assert npu.storage_format(second) == stand_in.NZ and first.data_ptr() != second.data_ptr()


def test_a_call_reads_only_the_experts_that_get_a_token():
    expert, gate = 3 * 256 * 96 * 2, 32 * 256 * 4
    workload = MoeLayer(SMALL, 1, quant="none")  # one token, with 4 routed experts and the shared one
    assert workload.weight_bytes(workload.arguments()) == 5 * expert + gate
    assert workload.held_bytes(workload.arguments()) == 33 * expert + gate
