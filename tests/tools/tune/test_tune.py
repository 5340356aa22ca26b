import json
from dataclasses import replace
from importlib import metadata

import pytest

from pypto_moe.kernels.chips import ASCEND_910
from pypto_moe.kernels.tiling.table import Entry, Scheduling, table_text
from pypto_moe.tools.common import options
from pypto_moe.tools.tune import session


def test_a_tuned_tiling_is_stamped_and_used(command, small, user_table):
    problem = *small, "--op", "select_experts", "--tokens", 16
    assert "(default)" in command("tune", *problem, "--show").out and not user_table.exists()
    before, done = json.loads(command("bench", *problem, "--json").out)[0], command("tune", *problem, "--trials", 2)
    (entry,) = json.loads(user_table.read_text())["entries"]
    assert done.status == 0
    assert f"{before['cycles'] / 1800:.1f} us before, {entry['cycles'] / 1800:.1f} us now (modelled)" in done.out
    assert (entry["soc"], entry["pypto"], entry["source"]) == ("910", metadata.version("pypto"), "cost_model")
    assert f"({user_table})" in command("tune", *problem, "--show").out
    assert json.loads(command("bench", *problem, "--json").out)[0]["cycles"] == entry["cycles"]


def test_a_corrupt_table_is_named_and_kept(command, small, user_table):
    user_table.write_text('{"format": 1, "entries": [')
    done = command("tune", *small)
    assert done.status == 2 and f"Cannot use the tuning table {user_table}" in done.err
    assert user_table.read_text() == '{"format": 1, "entries": ['


@pytest.mark.parametrize(("op", "measured_for"), [("select_experts", 16), ("fused_experts", 256)])
def test_a_tiling_that_was_measured_on_a_chip_stays(command, small, user_table, op, measured_for):
    """In format 1, the second entry also serves 16 tokens."""
    launch = options.workload(op, str(small[1]), measured_for, None).launches()[-1]
    entry = Entry(launch.tiling, 10**9, 0.0, "device", "0.2.1", Scheduling(3, 24))
    user_table.write_text(
        before := table_text({(ASCEND_910, launch.problem): entry}).replace('"format": 2', '"format": 1')
    )
    done = command("tune", *small, "--op", op, "--tokens", 16, "--trials", 1)
    assert done.status == 0 and "measured on a chip" in done.out
    session._store(user_table, ASCEND_910, launch.problem, replace(entry, source="cost_model"))
    assert user_table.read_text() == before


def test_a_whole_layer_has_three_ranges_and_shares_two_with_the_routed_experts(command, small):
    layer = command("tune", *small, "--op", "moe_layer", "--tp", 2, "--show").out
    assert [line.split()[-2] for line in layer.splitlines()[::2]] == ["T<=1", "T<=4", "T<=16"]
    routed = command("tune", *small, "--op", "fused_experts", "--tp", 2, "--ep", 1, "--show").out.splitlines()
    assert routed[:4] == layer.splitlines()[:4] and "fused_experts" in routed[4]  # it sorts from 5 tokens


def test_a_whole_layer_is_tuned(command, small, user_table):
    problem = *small, "--op", "moe_layer", "--tp", 2, "--tokens", 1
    assert command("tune", *problem, "--trials", 2).status == 0
    (entry,) = json.loads(user_table.read_text())["entries"]
    assert entry["problem"]["op"] == "moe_layer" and entry["tiling"]["trips"] * entry["tiling"]["group"] >= 2
    assert f"({user_table})" in command("tune", *problem, "--show").out
