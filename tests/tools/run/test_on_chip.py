"""`pypto-moe run` and `bench` as on an NPU: through the launcher to the interpreter, with planted times and faults."""

import json

import pytest
import torch

from pypto_moe.interfaces.cpu import host
from pypto_moe.interfaces.runtime import npu
from pypto_moe.kernels import releases
from pypto_moe.kernels.catalog import OUTPUT
from pypto_moe.kernels.chips import ASCEND_910
from pypto_moe.tools.bench import pictures
from pypto_moe.tools.common.presets import PRESETS
from pypto_moe.tools.doctor.findings import Finding
from pypto_moe.tools.run import launch_costs, on_chip
from pypto_moe.tools.verify import verification
from pypto_moe.tools.workloads import FusedExperts, MoeFusion, MoeLayer, rivals, stock
from support import clocked_chip
from support.clocked_chip import EMPTY_US, HOST_US, KEPT_TRIP_US, REBUILT_TRIP_US, SET_UP_US

CPU = torch.device("cpu")
RELEASED_KEYS = {"tokens", "errors", "failures", "mode", "us", "empty_us", "stock_us"}


@pytest.fixture
def chip(torch_npu, launches, monkeypatch):
    return clocked_chip.ClockedChip(torch_npu, launches, monkeypatch)


@pytest.fixture
def run(chip, command, small, tmp_path, monkeypatch):
    monkeypatch.setattr(on_chip, "findings", lambda index: [Finding("make", "/usr/bin/make")])

    def call(*arguments):
        done = command("run", *small, "--report", tmp_path / "report.json", *arguments)
        return done, json.loads((tmp_path / "report.json").read_text())

    return call


@pytest.fixture
def unfair(small):
    """The small model gets a top-k that only vLLM-Ascend has a kernel for."""
    config = json.loads(small[1].read_text())
    del config["model_type"]
    small[1].write_text(json.dumps(config | {"scoring_func": "sqrtsoftplus"}))


def test_few_compiles_give_the_whole_answer(run, chip, launches):
    chip.ours = lambda tokens, is_widened: {1: (45, 30), 16: (40.5, 40), 64: (70, 60)}[tokens][is_widened]
    chip.stock = lambda tokens, has_shared_expert: 40 if has_shared_expert else 20
    chip.noises = [-1, 0, 1]
    done, report = run()
    assert report["verdict"] == (
        "The results are right. Under replay: win at 1 token; tie at 16 tokens; loss at 64 tokens. "
        "If a second stream hides all of the stock shared expert: loss at 1, 16 tokens. "
        "Eagerly: loss at 1, 16, 64 tokens. "
        "The form of our shared expert to use under replay: widened at 1, 64 tokens; w8a8 at 16 tokens."
    )
    assert done.status == 0 and done.out.endswith(report["verdict"] + "\n") and "ok  make" in done.out
    count = 9 if releases.installed() is releases.Release.WHEEL else 10  # 0.2.0 has no choice of an early start
    assert len(launches.compiled) == report["variants"] == count and f"Compiled {count} variants" in done.out
    assert report["memory"]["variant_bytes"] == 1400e6 and report["doctor"][0]["subject"] == "make"
    assert "45.0 (2.0)" in done.out and "stock without shared" in done.out and "A loop trip adds 1.50 us" in done.out

    rows = report["results"]
    assert report["format"] == 1 and all(row.keys() >= RELEASED_KEYS for row in rows)
    assert [row["us"] for row in rows] == pytest.approx([45, 40.5, 70, 77, 72.5, 102])
    assert [row["widened_us"] for row in rows[:3]] == pytest.approx([30, 40, 60])
    assert all("ffn (torch_npu)" in row["errors"] for row in rows) and "widened ffn" in rows[0]["errors"]
    assert report["launch_costs"].keys() >= {"empty_us", "rebuilt_trip_us"}


@pytest.mark.usefixtures("unfair")
def test_a_win_over_a_rival_that_is_slower_than_vllm_ascend_is_not_comparable(run):
    done, report = run("--tokens", 1)
    assert "Under replay: not comparable at 1 token. Eagerly: loss at 1 token." in report["verdict"]
    assert done.status == 0 and report["results"][0]["stock_caveats"][0] in done.out
    assert "The top-k is checked against our reference alone: torch_npu has no top-k for sqrtsoftplus" in done.out


@pytest.mark.usefixtures("unfair")
def test_bench_shows_no_gain_that_is_not_comparable(chip, command, small):
    (row,) = json.loads(command("bench", *small, "--tokens", 1, "--json").out)
    assert (row["us"], row["stock_cycles"], row["speedup"]) == (30, 72_000, None)
    done = command("bench", *small, "--tokens", 1)
    assert "not comparable" in done.out and "Gain" not in done.out


@pytest.mark.usefixtures("unfair")
def test_bench_does_not_understate_a_loss_to_such_a_rival(chip, command, small, tmp_path, monkeypatch):
    chip.ours, figures = lambda tokens, is_widened: 50, []
    monkeypatch.setattr(pictures, "_save", lambda figure, path: figures.append(figure))
    (row,) = json.loads(command("bench", *small, "--tokens", 1, "--json", "--plot", tmp_path / "a.png").out)
    assert (row["outcome"], row["speedup"]) == ("loss", None)
    assert "stock ops (vLLM-Ascend is faster)" in [text.get_text() for text in figures[0].legends[0].get_texts()]


def test_it_says_when_no_expert_gets_a_token(run, command, small):
    flags = "--op", "fused_experts", "--ep", 16, "--tokens"
    done, report = run(*flags, 1)
    assert "No local expert gets a token" in report["results"][0]["note"] in done.out
    assert "No local expert gets a token" in command("bench", *small, *flags, "16,1").out


@pytest.mark.parametrize("name", ["bench", "tune"])
def test_a_layer_on_a_chip_cannot_be_given_a_routing(chip, command, small, name):
    done = command(name, *small, "--op", "moe_layer", "--tp", 2, "--tokens", 1, "--routing", "skewed")
    assert done.status == 2 and "--routing skewed" in done.err and "its gate" in done.err


def refuse(*arguments, **keywords):
    raise RuntimeError("aclnnQuantMatmul is not in this CANN")


def test_a_golden_that_fails_fails_the_run(run, monkeypatch):
    monkeypatch.setitem(stock.SEQUENCES, "moe_fusion", refuse)
    done, report = run("--tokens", 1)
    assert done.status == 1 and report["verdict"].startswith("FAILED") and "aclnnQuantMatmul" in report["verdict"]
    assert report["launch_costs"]["empty_us"] == pytest.approx(EMPTY_US)


def test_a_rival_that_fails_fails_the_run(run, monkeypatch):
    monkeypatch.setattr(rivals.Rival, "call", refuse)
    done, report = run("--tokens", 1, "--op", "gate")
    assert done.status == 1 and report["verdict"].startswith("FAILED") and "aclnnQuantMatmul" in report["verdict"]


def test_a_replay_that_ignores_new_inputs_fails_and_wins_nothing(run, chip, monkeypatch):
    def replay(graph):
        if not chip.is_checking:
            return timed_replay(graph)
        for step in graph:
            for output in step.args[0].having(OUTPUT).values():
                output.zero_()

    timed_replay = clocked_chip.Graph.replay
    monkeypatch.setattr(clocked_chip.Graph, "replay", replay)
    done, report = run("--tokens", 1, "--op", "gate")
    assert done.status == 1 and report["verdict"].startswith("FAILED. replay, 1 tokens") and "eager," not in done.out
    assert [row["outcome"] for row in report["results"]] == ["wrong result", "loss"]


def test_faults_of_the_installation_and_of_the_compile_reach_the_report(run, monkeypatch):
    monkeypatch.setattr(on_chip, "findings", lambda index: [Finding("bisheng", "not on PATH", "Set CANN up.")])
    monkeypatch.setattr(npu, "peak_bytes", lambda call: (_ for _ in ()).throw(RuntimeError("_Map_base::at")))
    done, report = run()
    assert done.status == 1 and "bisheng needs mending" in report["verdict"] and "_Map_base::at" in report["verdict"]


def test_nothing_compiles_where_no_graph_can_be_captured(run, launches, monkeypatch):
    monkeypatch.setenv("TASK_QUEUE_ENABLE", "2")
    done, report = run()
    assert done.status == 1 and "TASK_QUEUE_ENABLE=2" in report["verdict"] and not launches.compiled


@pytest.mark.usefixtures("cann_9")
@pytest.mark.parametrize("soc", [220, 260])
def test_launch_costs(chip, torch_npu, launches, soc):
    torch_npu.npu.get_soc_version = lambda: soc
    late = EMPTY_US + SET_UP_US
    empty = {"empty_us": EMPTY_US, "empty_without_early_start_us": late} if soc == 220 else {"empty_us": late}
    others = {"eager_empty_us": late + HOST_US, "rebuilt_trip_us": REBUILT_TRIP_US, "kept_trip_us": KEPT_TRIP_US}
    assert (costs := launch_costs.LaunchCosts(CPU, npu.chip()).measure()) == pytest.approx(empty | others)
    assert ("3.0 us under replay with PyPTO's early start, 15.0 us" in launch_costs.describe(costs)) == (soc == 220)
    assert len(launches.compiled) == 1 + len(empty)


@pytest.mark.parametrize(("is_kept", "trips_built"), [(True, 0), (False, launch_costs.TRIPS)])
def test_pypto_rebuilds_the_trips_that_are_timed_as_rebuilt(is_kept, trips_built):
    launch = launch_costs.empty_launch(CPU, ASCEND_910, launch_costs.TRIPS, is_kept)
    profile = host.model(launch, ASCEND_910)
    assert (len(profile.tasks), profile.trips_built) == (launch_costs.TRIPS, trips_built)
    assert verification.check_code(launch, ASCEND_910)[0] == []
    host.interpret(launch)
    assert launch.tensors["out"].eq(1).all()


def test_the_widened_form_is_tried_only_where_it_may_win():
    glm, qwen = PRESETS["glm-4.5"], PRESETS["qwen3-30b-a3b"]
    tried = [MoeFusion(glm, 16, 8), MoeLayer(glm, 16, 8)]
    others = [MoeFusion(glm, 16, 1), MoeFusion(glm, 256, 8), MoeFusion(glm, 16, 8, quant="none")]
    others += [MoeFusion(qwen, 16, 4), MoeLayer(qwen, 16, 4), FusedExperts(glm, 16, 8)]
    assert [each for each in tried + others if on_chip._widened(each)] == tried


def test_a_whole_layer_is_compared_with_the_stock_sequence(run, launches):
    done, report = run("--op", "moe_layer", "--tp", 2, "--tokens", 1)
    assert done.status == 0 and "I=128, shared I=128" in done.out
    own = ["experts", "experts (torch_npu)"]
    assert [(row["mode"], round(row["stock_us"]), sorted(row["errors"])) for row in report["results"]] == [
        ("replay", 40, own + [f"widened {name}" for name in own]),
        ("eager", 40, own),
    ]
    assert any("place_results" in launch.named for launch in launches)
