"""Reading tuning tables, and which one counts."""

import pytest
import torch

import pypto_moe
from pypto_moe.interfaces import tilings
from pypto_moe.kernels.chips import ASCEND_910
from pypto_moe.kernels.tiling.table import read_table, table_text
from pypto_moe.tools.common.presets import PRESETS
from pypto_moe.tools.workloads import SelectExperts

pytestmark = pytest.mark.any_pypto

# Users keep such files, so every release must read this one.
FORMAT_1 = """{"format": 1, "entries": [
{"soc": "910", "problem": {"op": "select_experts", "max_tokens": 16, "hidden": 0, "experts": 160, "intermediate": 0, \
"operands": ""}, "tiling": {"block": 2}, "cycles": 9000, "error": 1e-07, "source": "device", "pypto": "0.2.1"}
]}
"""


def test_format_1_survives_a_round_trip(user_table):
    user_table.write_text(FORMAT_1)
    assert table_text(read_table(user_table)) == FORMAT_1


def test_scheduling_options_survive_a_round_trip(user_table):
    text = FORMAT_1.replace('"0.2.1"', '"0.2.1", "scheduling": {"device_sched_mode": 0}')
    user_table.write_text(text)
    assert table_text(read_table(user_table)) == text


def test_the_users_table_overrides_only_its_own_entries(user_table, monkeypatch, capsys):
    user_table.write_text(FORMAT_1)
    monkeypatch.setenv("PYPTO_MOE_SHOW_TILING", "1")
    (own,), (other,) = (SelectExperts(PRESETS["glm-4.5"], tokens).launches() for tokens in (7, 17))
    assert own.tiling.block == 2 and f"RouterTiling(block=2) ({user_table})" in capsys.readouterr().err
    assert tilings.choose(ASCEND_910, other.problem).origin == "shipped"
    assert tilings.choose(ASCEND_910, other.problem._replace(experts=161)).origin == "default"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("]}", "", "line"),
        ('"format": 1', '"format": 2', "has format 2"),
        ('"block": 2', '"block": 0', "block must be a positive integer"),
        ('"block"', '"rows"', "needs the fields"),
        ('"0.2.1"', '"0.2.1", "scheduling": {"device_sched_mode": 4}', "device_sched_mode must be an integer from 0"),
        ('"0.2.1"', '"0.2.1", "scheduling": {"run_mode": 1}', "'run_mode' is missing or unknown"),
        ("select_experts", "topk", "'topk' is missing or unknown"),
        ('"soc": "910", ', "", "'soc' is missing"),
        ('"soc": "910"', '"soc": 910', "soc must be"),
    ],
)
def test_a_corrupt_table_stops_the_call(user_table, old, new, message):
    user_table.write_text(FORMAT_1.replace(old, new))
    with pytest.raises(ValueError, match=f"{user_table}: .*{message}"):
        pypto_moe.select_experts(torch.ones(1, 8), 2, True)
