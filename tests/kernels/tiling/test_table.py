"""Reading tuning tables, and which one counts."""

import dataclasses
import json
from types import SimpleNamespace

import pytest
import torch

import pypto_moe
from pypto_moe.interfaces.cpu import host
from pypto_moe.interfaces.runtime import npu, tilings
from pypto_moe.kernels import releases
from pypto_moe.kernels.chips import ASCEND_910
from pypto_moe.kernels.releases import Release
from pypto_moe.kernels.tiling import table
from pypto_moe.kernels.tiling.problem import GateOperands, Operands, Problem
from pypto_moe.kernels.tiling.space import default_tiling, suits
from pypto_moe.kernels.tiling.table import SHIPPED, Entry, read_table, table_text
from pypto_moe.tools.common.presets import PRESETS
from pypto_moe.tools.workloads import WORKLOADS, SelectExperts, SharedExpert
from support.cases import SMALL
from support.shipped import TABLE

pytestmark = pytest.mark.any_pypto

ONE_ENTRY = """{"format": 2, "entries": [
{"soc": "910", "problem": {"op": "select_experts", "max_tokens": 16, "hidden": 0, "experts": 160, "intermediate": 0, \
"operands": ""}, "tiling": {"block": 2}, "cycles": 9000, "error": 1e-07, "source": "device", "pypto": "0.2.1"}
]}
"""


def test_a_table_survives_a_round_trip(user_table):
    user_table.write_text(ONE_ENTRY)
    assert table_text(read_table(user_table)) == ONE_ENTRY


def test_scheduling_options_survive_a_round_trip(user_table):
    text = ONE_ENTRY.replace('"0.2.1"', '"0.2.1", "scheduling": {"device_sched_mode": 0}')
    user_table.write_text(text)
    assert table_text(read_table(user_table)) == text


def test_the_users_table_overrides_only_its_own_entries(user_table, monkeypatch, capsys):
    user_table.write_text(ONE_ENTRY)
    monkeypatch.setenv("PYPTO_MOE_SHOW_TILING", "1")
    (own,), (other,) = (SelectExperts(PRESETS["glm-4.5"], tokens).launches() for tokens in (7, 17))
    assert own.tiling.block == 2 and f"RouterTiling(block=2) ({user_table})" in capsys.readouterr().err
    assert tilings.choose(*next(iter(TABLE))).origin == "shipped"
    assert tilings.choose(ASCEND_910, other.problem._replace(experts=161)).origin == "default"


def test_no_shipped_row_repeats_the_default_rule():
    assert [key for key, entry in TABLE.items() if entry.tiling == default_tiling(*key)] == []


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("]}", "", "line"),
        ('"format": 2', '"format": 3', "has format 3"),
        ('"block": 2', '"block": 0', "block must be a positive integer"),
        ('{"block": 2}', "{}", "tiling must have the fields"),
        ('"block"', '"rows"', "rows is none of the fields"),
        ('"0.2.1"', '"0.2.1", "scheduling": {"device_sched_mode": 4}', "device_sched_mode must be an integer from 0"),
        ('"0.2.1"', '"0.2.1", "scheduling": {"run_mode": 1}', "'run_mode' is missing or unknown"),
        ("select_experts", "topk", "'topk' is missing or unknown"),
        ('"soc": "910", ', "", "'soc' is missing"),
        ('"soc": "910"', '"soc": 910', "soc must be"),
    ],
)
def test_a_corrupt_table_stops_the_call(user_table, old, new, message):
    user_table.write_text(ONE_ENTRY.replace(old, new))
    with pytest.raises(ValueError, match=f"{user_table}: .*{message}"):
        pypto_moe.select_experts(torch.ones(1, 8), 2, True)


def test_a_table_opens_whole_after_every_class_gains_fields(monkeypatch):
    def grown(tiling, unroll):
        """With one field that has a default, and one that has none."""
        values = {name: grown(v, unroll) if dataclasses.is_dataclass(v) else v for name, v in vars(tiling).items()}
        added = [("depth", int), ("unroll", int, 1)]
        kind = dataclasses.make_dataclass("Grown", added, bases=(type(tiling),), frozen=True, kw_only=True)
        return kind(**values, depth=3, unroll=unroll)

    before = read_table(SHIPPED / "910.json")
    monkeypatch.setattr(table, "default_tiling", lambda *key: grown(default_tiling(*key), unroll=4))
    after = read_table(SHIPPED / "910.json")
    assert len(after) == len(before) > 0
    for key, entry in before.items():
        assert dataclasses.asdict(after[key].tiling) == dataclasses.asdict(grown(entry.tiling, unroll=1))


GATE = Problem("gate", 1, hidden=64, experts=32, operands=Operands(GateOperands.BOTH_FP32))


def write_gate_entry(path, **matmul):
    document = json.loads(
        table_text({(ASCEND_910, GATE): Entry(default_tiling(ASCEND_910, GATE), 1, 0.0, "device", "0.2.0")})
    )
    document["entries"][0]["tiling"]["gate"] |= matmul
    path.write_text(json.dumps({"format": 2, "entries": json.loads(ONE_ENTRY)["entries"] + document["entries"]}))


@pytest.mark.parametrize(("field", "value"), [("n", 7), ("n", 24), ("k", 48)])
def test_a_tile_that_the_cube_cannot_take_names_its_entry(user_table, field, value):
    write_gate_entry(user_table, **{field: value})
    with pytest.raises(ValueError, match=rf"{user_table}: in entry 2 \(gate H=64 E=32 .*gate.{field} must be a mul"):
        pypto_moe.gate(torch.ones(32, 64), torch.ones(1, 64))


def test_a_tiling_that_only_pypto_refuses_names_its_entry(user_table):
    if releases.installed() is Release.UNTRIED:
        pytest.skip("needs the CPU tools")
    (launch,) = SharedExpert(SMALL, 1).launches()
    tiling = default_tiling(ASCEND_910, launch.problem)
    tiling = dataclasses.replace(tiling, up=dataclasses.replace(tiling.up, n=16))  # too narrow only for int8
    user_table.write_text(table_text({(ASCEND_910, launch.problem): Entry(tiling, 1, 0.0, "device", "0.2.0")}))
    tilings.reload()
    with pytest.raises(pypto_moe.KernelError, match=f"{user_table} sets the tiling of {launch.problem} on the 910"):
        host.compile_fully(*SharedExpert(SMALL, 1).launches())


def test_a_shipped_tiling_gives_way_where_it_would_take_a_second_round(torch_npu):
    torch_npu.npu.get_device_properties = lambda index: SimpleNamespace(cube_core_num=20)
    chip = npu.chip()
    origins = {tilings.choose(chip, problem).origin for soc, problem in read_table(SHIPPED / "910.json")}
    assert chip.cube_cores == 20 and origins == {"shipped", "default"}


@pytest.mark.parametrize("kind", WORKLOADS.values())
def test_each_problem_survives_a_table_and_can_be_judged_for_fewer_cores(kind, user_table):
    launches = [kind(SMALL, 7, quant=quant).launches()[-1] for quant in kind.quants_for(ASCEND_910)]
    entries = {(ASCEND_910, launch.problem): Entry(launch.tiling, 1, 0.0, "device", "0.2.1") for launch in launches}
    user_table.write_text(table_text(entries))
    assert read_table(user_table) == entries
    assert all(suits(ASCEND_910.with_cores(20), launch.problem, launch.tiling) for launch in launches)
