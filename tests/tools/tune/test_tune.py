import json


def test_a_tuned_tiling_is_stamped_and_used(command, small, user_table):
    problem = *small, "--op", "select_experts", "--tokens", 16
    assert "(default)" in command("tune", *problem, "--show").out and not user_table.exists()
    assert command("tune", *problem, "--trials", 2).status == 0
    (entry,) = json.loads(user_table.read_text())["entries"]
    assert (entry["soc"], entry["pypto"], entry["source"]) == ("910", "0.2.0", "cost_model")
    assert f"({user_table})" in command("tune", *problem, "--show").out
    assert json.loads(command("bench", *problem, "--json").out)[0]["cycles"] == entry["cycles"]


def test_a_corrupt_table_is_named_and_kept(command, small, user_table):
    user_table.write_text('{"format": 1, "entries": [')
    done = command("tune", *small)
    assert done.status == 2 and f"Cannot use the tuning table {user_table}" in done.err
    assert user_table.read_text() == '{"format": 1, "entries": ['
