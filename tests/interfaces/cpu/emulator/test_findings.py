"""Each kind of finding, from a kernel that PyPTO miscompiles or from generated code that is damaged here."""

import pickle
from pathlib import Path

import pytest
import torch

import pypto_moe
from pypto_moe.interfaces.cpu import host
from pypto_moe.interfaces.cpu.emulator import execution, inspection
from pypto_moe.interfaces.cpu.emulator.findings import FindingsError, Kind
from pypto_moe.kernels import releases
from pypto_moe.kernels.catalog import WEIGHT
from pypto_moe.kernels.chips import ASCEND_910, ASCEND_950
from pypto_moe.kernels.releases import Release
from support.emulation import adds_one, damaged, launch_of

MISCOMPILES = releases.installed() is Release.WHEEL
SHARES_TILES = releases.installed() is not Release.CANN_9_1
LOADED = r"(?:set|wait)_flag\(PIPE_MTE2, PIPE_V, \w+\);"
COMPUTED = r"(?:set|wait)_flag\(PIPE_V, PIPE_MTE3, \w+\);"


@pytest.fixture(params=[ASCEND_910, ASCEND_950], ids=str)
def chip(request):
    return request.param


def findings_of(launch, program=None, chip=ASCEND_910):
    before = launch.tensors["out"].clone()
    with pytest.raises(pypto_moe.KernelError) as caught:
        execution.run(program, launch) if program else host.emulate(launch, chip=chip)
    assert torch.equal(launch.tensors["out"], before)
    assert isinstance(caught.value, FindingsError), caught.value
    for finding in caught.value.findings:
        assert f"{finding.kind.value} in {launch.kernel}" in str(caught.value) and finding.where in str(caught.value)
    return caught.value.findings


def line_at(finding):
    path, number = finding.where.rsplit(":", 1)
    return Path(path).read_text().split("\n")[int(number) - 1]


def gather():
    return launch_of(
        "gathers_by_part_of_an_index",
        torch.randn(32, 64),
        torch.randperm(32)[None, :16].float().clone(),
        torch.zeros(1, 16, 64),
    )


def scatter():
    return launch_of(
        "scatters_into_equal_tiles", torch.arange(128, dtype=torch.int32).view(16, 8) % 61, torch.zeros(1, 64)
    )


def test_inspection_needs_neither_clang_nor_headers(chip, monkeypatch):
    monkeypatch.delenv("PTO_TILE_LIB_CODE_PATH", raising=False)
    gathering, scattering = (
        pickle.loads(pickle.dumps(host.generate(launch, chip))) for launch in (gather(), scatter())
    )
    assert bool(inspection.unbound_addresses(gathering)) == MISCOMPILES
    assert bool(inspection.shared_scatter_targets(scattering)) == SHARES_TILES
    assert not inspection.unbound_addresses(scattering) and not inspection.shared_scatter_targets(gathering)


@pytest.mark.emulator
def test_unbound_address(chip):
    launch = gather()
    if MISCOMPILES:
        finding = findings_of(launch, chip=chip)[0]
        assert finding.kind == Kind.UNBOUND_ADDRESS and "GET_PARAM_ADDR" in line_at(finding)
    else:
        host.emulate(launch)
        assert torch.equal(launch.tensors["out"], launch.first[launch.tensors["positions"].long()])


def test_an_address_of_another_type_is_unbound():
    (finding, _) = inspection.unbound_addresses(
        damaged(host.generate(adds_one()), r"\(__gm__ float\*\)", "(__gm__ half*)")
    )
    assert finding.kind == Kind.UNBOUND_ADDRESS and "a pointer to half" in finding.message


@pytest.mark.emulator
def test_shared_scatter_target():
    launch = scatter()
    if SHARES_TILES:
        (finding,) = findings_of(launch)
        assert finding.kind == Kind.SHARED_SCATTER_TARGET and "scatter" in line_at(finding).lower()
    else:
        host.emulate(launch)
        assert torch.equal(launch.tensors["out"], torch.zeros(16, 64).scatter(1, launch.first.long(), 1.0).sum(0, True))


@pytest.mark.emulator
@pytest.mark.parametrize(
    ("pattern", "replacement", "kind", "message", "statement"),
    [
        (LOADED, "", Kind.RACE, "vadds on V reads UB that MTE2 may still be writing", "TAddS"),
        (COMPUTED, "", Kind.RACE, "a store on MTE3 reads UB that V may still be writing", "TStore"),
        (r"TAddS.*", r"\g<0> \g<0>", Kind.RACE, "vadds on V reads UB that V may still be writing", "TAddS"),
        (r"(?s)(TLoad.*?;)(.*TStore.*?;)", r"\1\2 \1", Kind.RACE, "writes UB that MTE3 may still be reading", "TStore"),
        (r"(?s)(TStore.*?;)", r"\1 *UB_S0_E2048_T = 0;", Kind.RACE, "scalar instruction on S writes UB", "TStore"),
        (LOADED, r"\g<0> \g<0>", Kind.FLAG_COLLISION, "from MTE2 to V is set while it is still set", "set_flag"),
        (r"set_flag\(PIPE_V.*", "", Kind.FAULT, "deadlock", "wait_flag"),
        (r"get_imm\(0x0\)", "get_imm(0x4)", Kind.FAULT, "not aligned to 32 bytes", "TLoad"),
        (r"get_imm\(0x0\)", "get_imm(0x2ff00)", Kind.WRITE_OUT_OF_BOUNDS, "a load writes outside UB", "TLoad"),
        (r"TStore.*", r"\g<0> set_flag(PIPE_V, PIPE_S, EVENT_ID3);", Kind.SUSPECT, "is left set", "TStore"),
        (r"TStore.*", r"\g<0> set_mask_count();", Kind.SUSPECT, "mask is left changed", "TStore"),
        (r"TStore.*", r"\g<0> vrelu(0);", Kind.NOT_EMULATED, "vrelu", "TStore"),
    ],
    ids=lambda value: value.name if isinstance(value, Kind) else "",
)
def test_damaged_code(pattern, replacement, kind, message, statement):
    launch = adds_one()
    findings = findings_of(launch, damaged(host.generate(launch), pattern, replacement))
    matching = [finding for finding in findings if finding.kind == kind and message in finding.message]
    assert matching, findings
    assert line_at(matching[0]).startswith(statement)


IN_A_FUNCTION = "__VEC_SCOPE__ { vector_f32 r; auto all = pset_b32(PAT_ALL); auto* p = UB_S0_E2048_T; %s }"
ROUND_TRIP = "vlds(r, p, 0, NORM); vsts(r, p, 0, NORM_B32, all); %s vlds(r, p, 0, NORM); vabs(r, r, all);"
AFTER_THE_SUM = r"TAddS.*"


@pytest.mark.emulator
@pytest.mark.parametrize(
    ("pattern", "replacement", "kind", "message"),
    [
        (LOADED, "", Kind.RACE, "vlds on V reads UB that MTE2 may still be writing"),
        (COMPUTED, "", Kind.RACE, "a store on MTE3 reads UB that V may still be writing"),
        (AFTER_THE_SUM, IN_A_FUNCTION % (ROUND_TRIP % ""), Kind.RACE, "vlds on V reads UB that V may still be writing"),
        (LOADED, r"\g<0> \g<0>", Kind.FLAG_COLLISION, "is set while it is still set"),
        (AFTER_THE_SUM, IN_A_FUNCTION % "vlds(r, p, 1, NORM);", Kind.FAULT, "not aligned to 32 bytes"),
        (AFTER_THE_SUM, IN_A_FUNCTION % "vlds(r, p, 65504, NORM);", Kind.READ_OUT_OF_BOUNDS, "vlds reads outside UB"),
        (r"get_imm\(0x0\)", "get_imm(0x3df00)", Kind.WRITE_OUT_OF_BOUNDS, "a load writes outside UB"),
        (r"TStore.*", r"\g<0> set_flag(PIPE_V, PIPE_S, EVENT_ID3);", Kind.SUSPECT, "is left set"),
        (AFTER_THE_SUM, r'\g<0> PTO_ASSERT(1 == 2, "planted");', Kind.HEADER_ASSERT, "1 == 2"),
        (AFTER_THE_SUM, r"\g<0> vpack(0);", Kind.NOT_EMULATED, "vpack"),
        (
            AFTER_THE_SUM,
            r"\g<0> load_cbuf_to_ca((half*)emulator::L0A_BASE, (half*)emulator::L1_BASE, 0, 0, 0, 1, 1, 1, false);",
            Kind.EMPTY_INSTRUCTION,
            "load2d has a size of 0",
        ),
    ],
    ids=lambda value: value.name if isinstance(value, Kind) else "",
)
def test_damaged_code_of_a_950(pattern, replacement, kind, message):
    launch = adds_one()
    findings = findings_of(launch, damaged(host.generate(launch, ASCEND_950), pattern, replacement))
    assert any(finding.kind == kind and message in finding.message for finding in findings), findings


@pytest.mark.emulator
def test_a_950_has_more_ub_and_orders_a_function_by_its_barriers():
    launch = adds_one()
    program = damaged(host.generate(launch, ASCEND_950), r"get_imm\(0x0\)", "get_imm(0x30000)")
    round_trip = r"\g<0> " + IN_A_FUNCTION % (ROUND_TRIP % "mem_bar(VST_VLD);")
    execution.run(damaged(program, AFTER_THE_SUM, round_trip), launch)
    assert torch.equal(launch.tensors["out"], launch.first + 1)


@pytest.mark.emulator
@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("mad(L0C, L0A, L0B, 0, 16, 16, 0, false, false, true);", "mad has a size of 0"),
        ("load_cbuf_to_ca(L0A, L1, 0, 0, 1, 0, 0, false, inc);", "load2d has a size of 0"),
        ("create_cbuf_matrix(L1, 0, 0);", "create_cbuf_matrix has a size of 0"),
    ],
)
def test_empty_instructions_of_the_cube(statement, message):
    types = {"L1": "half", "L0A": "half", "L0B": "half", "L0C": "float"}
    pointers = " ".join(f"auto* {name} = ({kind}*)emulator::{name}_BASE;" for name, kind in types.items())
    launch = launch_of("multiplies_a_block", torch.ones(32, 64).half(), torch.ones(64, 64).half(), torch.zeros(32, 64))
    (finding,) = findings_of(launch, damaged(host.generate(launch), r"TStore.*", rf"\g<0> {pointers} {statement}"))
    assert finding.kind == Kind.EMPTY_INSTRUCTION and message in finding.message


@pytest.mark.emulator
def test_a_mask_of_all_zeros():
    (finding,) = findings_of(launch_of("divides_two_columns", torch.ones(5, 64), torch.zeros(5, 1)))
    assert finding.kind == Kind.EMPTY_INSTRUCTION and "vdiv runs under a mask of all zeros" in finding.message
    host.emulate(launch := launch_of("divides_two_columns", torch.ones(9, 64), torch.zeros(9, 1)))
    assert launch.tensors["out"].flatten().tolist() == [64] * 9


@pytest.mark.emulator
def test_failed_header_assert():
    x = torch.ones(32, 1 << 16).half()  # its rows are too far apart for a matmul's load
    finding = findings_of(launch_of("multiplies_a_block", x, torch.ones(64, 64).half(), torch.zeros(32, 64)))[0]
    assert finding.kind == Kind.HEADER_ASSERT and "65535" in finding.message and line_at(finding).startswith("TLoad")


@pytest.mark.emulator
def test_read_out_of_bounds(chip):
    (finding,) = findings_of(adds_one(x=torch.randn(5, 64)), chip=chip)
    assert (finding.kind, finding.excess) == (Kind.READ_OUT_OF_BOUNDS, 3 * 64 * 4)
    assert "x [5, 64]" in finding.message and line_at(finding).startswith("TLoad")


@pytest.mark.emulator
def test_a_read_within_the_storage_is_allowed_and_gets_poison():
    storage = torch.randn(10, 64)
    launch = adds_one(x=storage[2:7])
    host.emulate(launch)
    assert torch.equal(launch.tensors["out"][:5], storage[2:7] + 1) and launch.tensors["out"][5:].isnan().all()
    assert findings_of(adds_one(x=storage[3:8]))[0].excess == 64 * 4


@pytest.mark.emulator
def test_write_out_of_bounds_even_within_the_storage(chip):
    storage = torch.zeros(16, 64)
    (finding,) = findings_of(adds_one(out=storage[:7]), chip=chip)
    assert (finding.kind, finding.excess) == (Kind.WRITE_OUT_OF_BOUNDS, 64 * 4)
    assert "out [7, 64]" in finding.message and line_at(finding).startswith("TStore") and not storage.any()


@pytest.mark.emulator
@pytest.mark.parametrize("nz", [False, True])
def test_a_matmul_of_a_partial_block(nz):
    storage, w = torch.randn(32, 64).half(), torch.randn(64, 64).half()
    if MISCOMPILES and nz:
        (finding,) = findings_of(
            launch_of("multiplies_a_block", storage[:5].clone(), w, torch.zeros(5, 64), roles={"w": WEIGHT})
        )
        assert (finding.kind, finding.excess) == (Kind.READ_OUT_OF_BOUNDS, 27 * 64 * 2)
    launch = launch_of("multiplies_a_block", storage[:5], w, torch.zeros(5, 64), roles={"w": WEIGHT})
    host.emulate(launch, nz)
    torch.testing.assert_close(launch.tensors["out"], storage[:5].float() @ w.float())


@pytest.mark.emulator
def test_a_crash_names_its_cause_and_the_next_call_works():
    launch = adds_one()
    with pytest.raises(pypto_moe.KernelError, match=r"adds_one.*SIGSEGV"):
        execution.run(damaged(host.generate(launch), r"TStore.*", "*(volatile int*)8 = 0;"), launch)
    host.emulate(launch)
    assert torch.equal(launch.tensors["out"], launch.first + 1)
