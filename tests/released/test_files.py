"""Files that the release wrote still load, and what is written today has all that they had."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from pypto_moe import MoELayer
from pypto_moe.interfaces.cpu import host
from pypto_moe.interfaces.layer.checkpoint.source import Checkpoint
from pypto_moe.interfaces.layer.shard import Shard
from pypto_moe.interfaces.serving import stored_timings
from pypto_moe.kernels.chips import ASCEND_910
from pypto_moe.kernels.tiling.table import read_table, table_text
from pypto_moe.tools.workloads import GroupedMatmul
from support.cases import assert_accurate
from support.models import model_of

FIRST, SECOND, THIRD = (Path(__file__).with_name(commit) for commit in ("db8d775", "a521e64", "e3932dd"))


def outline(value, path=""):
    """Each place in a JSON document that has a value, with the kind of that value."""
    if isinstance(value, dict):
        return {place for key, item in value.items() for place in outline(item, f"{path}.{key}")}
    if isinstance(value, list):
        return {(path, "list")}.union(*(outline(item, f"{path}[]") for item in value))
    kind = "number" if type(value) in (int, float) else type(value).__name__
    return {(path, "present")} | (set() if value is None else {(path, kind)})


def holds(today, released):
    if not isinstance(released, dict):
        return today == released
    return all(key in today and holds(today[key], value) for key, value in released.items())


@pytest.mark.any_pypto
@pytest.mark.parametrize("release", [FIRST, SECOND, THIRD], ids=lambda folder: folder.name)
def test_a_table_loses_nothing_when_it_is_written_again(release):
    released = json.loads((release / "tilings.json").read_text())["entries"]
    today = json.loads(table_text(read_table(release / "tilings.json")))["entries"]
    for entry in released:
        is_grouped = entry["problem"]["op"] == "grouped_matmul_finalize_routing"
        tiling = entry["tiling"]
        if "merge" in tiling:
            tiling["cube_merge" if is_grouped else "vector_merge"] = tiling.pop("merge")
        for unread in ("chunk", "combine") if is_grouped else ():  # no kernel of the second release read them
            tiling.pop(unread, None)
    assert [entry for entry in released if not any(holds(row, entry) for row in today)] == []


@pytest.mark.any_pypto
@pytest.mark.parametrize(
    "options",
    [
        "--op gate",
        "--op select_experts",
        "--op ffn_shared_expert_quant",
        "--op moe_fusion",
        "--op moe_fusion --soc 950",
        "--op fused_experts",
        "--op fused_experts --quant fp8-a16",
        "--op grouped_matmul_finalize_routing --model k=2048,n=7168,e=8",
        "--op grouped_matmul_finalize_routing --quant w4a8",
    ],
)
def test_calls_find_their_entries(command, user_table, options):
    shutil.copy(FIRST / "tilings.json", user_table)
    assert f"({user_table})" in command("tune", "--show", "--tokens", 16, *options.split()).out


@pytest.mark.parametrize("quant", GroupedMatmul.quants)
def test_a_released_grouped_tiling_gives_right_results(quant):
    workload = GroupedMatmul(model_of(1408, 2, 2, 64), 70, quant=quant)
    problem = workload.launches()[-1].problem._replace(hidden=2048, intermediate=7168)
    tiling = read_table(FIRST / "tilings.json")[ASCEND_910, problem].tiling
    arguments = workload.arguments()
    out = workload.call_through(arguments, lambda launch: host.interpret(launch.with_tiling(launch.tiling and tiling)))
    assert_accurate(workload.check(arguments, out))


@pytest.mark.parametrize("name", ["bench", "verify"])
def test_a_report_keeps_its_keys(command, tmp_path, name):
    assert command(name, "--op", "select_experts", "--tokens", 4, "--report", tmp_path / "report.json").status == 0
    today, released = (
        json.loads(path.read_text()) for path in (tmp_path / "report.json", FIRST / f"{name}_report.json")
    )
    assert outline(released) - outline(today) == set()
    assert all(today[key] == released[key] for key in ("format", "command", "soc"))


def save_checkpoint_of_ones(folder, config):
    hidden, experts, width = (config[key] for key in ("hidden_size", "n_routed_experts", "moe_intermediate_size"))
    shapes = {"gate.weight": (experts, hidden), "gate.e_score_correction_bias": (experts,)}
    for expert in ("shared_experts", *(f"experts.{index}" for index in range(experts))):
        shapes |= {f"{expert}.{name}_proj.weight": (width, hidden) for name in ("gate", "up")}
        shapes[f"{expert}.down_proj.weight"] = hidden, width
    tensors = {f"model.layers.0.mlp.{name}": torch.ones(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def assert_as_released(today, released):
    """Another CPU adds up in another order, which can move a result by one step of bf16."""
    torch.testing.assert_close(today, released, rtol=0, atol=float(released.abs().max()) * 2**-7)


@pytest.mark.parametrize("quant", ["w8a8", None])
@pytest.mark.parametrize("release", [FIRST, THIRD], ids=lambda folder: folder.name)
def test_a_state_dict_gives_the_released_output(tmp_path, release, quant):
    released = torch.load(release / f"layer_{quant or 'none'}.pt")
    save_checkpoint_of_ones(tmp_path, released["config"])
    layer = MoELayer.from_checkpoint(tmp_path, 0, quant)
    layer.load_state_dict(released["state_dict"])
    assert_as_released(layer(released["input"]), released["output"])


@pytest.mark.parametrize("parallel", ["tensor", "expert"])
@pytest.mark.parametrize("release", [SECOND, THIRD], ids=lambda folder: folder.name)
def test_the_state_dict_of_one_rank(tmp_path, release, parallel):
    released = torch.load(release / f"layer_{parallel}_parallel.pt")
    save_checkpoint_of_ones(tmp_path, released["config"])
    layer = MoELayer(Checkpoint(tmp_path, 0), released["quant"], Shard(*released["shard"]))
    layer.load_state_dict(released["state_dict"])
    weights, ids, shared = layer.route(released["input"])
    assert_as_released(shared, released["shared"])
    assert_as_released(layer.routed(released["input"], weights, ids), released["routed"])


@pytest.mark.any_pypto
def test_the_plugins_timings():
    sizes = {"replay": [2, 4, 8], "eager": [1, 3, 7, 15, 16]}
    timings = stored_timings.load(SECOND / "vllm_timings.json", sizes, ("stock", "ours"))
    assert timings == {how: {n: {"stock": 100, "ours": 50 if n <= 7 else 200} for n in sizes[how]} for how in sizes}
