"""`pypto-moe run` as on an NPU: through the launcher to the interpreter, beside the stand-in's stock ops."""

import json

import pytest
import torch

from pypto_moe.interfaces.cpu import host
from pypto_moe.interfaces.runtime import npu
from pypto_moe.interfaces.runtime.npu import launcher
from pypto_moe.kernels.catalog import OUTPUT
from pypto_moe.tools.doctor.findings import Finding
from pypto_moe.tools.run import on_chip
from pypto_moe.tools.workloads import device, stock
from support import stand_in


@pytest.fixture
def run(launches, torch_npu, command, small, tmp_path, monkeypatch):
    """Only checked launches compute. Ours takes 10 us for each token, and any other call 100 us."""
    graphs, native = [], launcher.run

    def queue(launch):
        native(launch)
        if torch_npu.is_capturing:
            graphs[-1].append(launch)
        elif not timed:
            host.interpret(launch)

    def timer(call):
        timed.append(call)
        before = len(launches)
        try:
            call()
        finally:
            timed.clear()
        is_ours = len(launches) > before and "hidden_states" in launches[-1].named
        return 10.0 * len(launches[-1].tensors[0]) if is_ours else 100.0

    def replay_timer(call):
        with torch_npu.npu.graph(torch_npu.npu.NPUGraph()):
            return timer(call)

    timed = []
    torch_npu.npu.NPUGraph = lambda: graphs.append(stand_in.Graph()) or graphs[-1]
    monkeypatch.setattr(launcher, "run", queue)
    monkeypatch.setattr(device, "find", lambda index: torch.device("cpu"))
    monkeypatch.setattr(on_chip, "findings", lambda index: [Finding("make", "/usr/bin/make")])
    monkeypatch.setitem(on_chip.MODES, "replay", (device.check_replay, replay_timer))
    monkeypatch.setitem(on_chip.MODES, "eager", (device.check_eager, timer))

    def call(*arguments):
        done = command("run", *small, "--report", tmp_path / "report.json", *arguments)
        return done, json.loads((tmp_path / "report.json").read_text())

    return call


def test_five_compiles_give_the_whole_answer(run, launches):
    done, report = run()
    assert done.status == 0 and len(launches.compiled) == 5 and done.err.count("compiled") == 5
    speed = "faster than torch_npu at 1 tokens, and slower than torch_npu at 16, 64 tokens"
    assert report["verdict"] == f"The results are right. Under replay, ours is {speed}. Eagerly, it is {speed}."
    assert done.out.endswith(report["verdict"] + "\n") and "hold 800 MB" in done.out and "ok  make" in done.out
    assert [(row["mode"], row["us"], row["stock_us"], row["empty_us"]) for row in report["results"]] == [
        (mode, us, 100, 100) for mode in ("replay", "eager") for us in (10, 160, 640)
    ]
    assert all("ffn (torch_npu)" in row["errors"] for row in report["results"])
    assert report["memory"]["variant_bytes"] == 800e6 and report["doctor"][0]["subject"] == "make"


def test_a_replay_that_ignores_new_inputs_fails(run, monkeypatch):
    def stale(graph):
        for launch in graph:
            for output in launch.having(OUTPUT).values():
                output.zero_()

    monkeypatch.setattr(stand_in.Graph, "replay", stale)
    done, report = run("--tokens", 3)
    assert done.status == 1 and report["verdict"].startswith("FAILED. replay, 3 tokens") and "eager," not in done.out


def test_a_rival_that_fails_says_why(run, monkeypatch):
    def refuse(**arguments):
        raise RuntimeError("aclnnQuantMatmul is not in this CANN")

    monkeypatch.setitem(stock.SEQUENCES, "moe_fusion", refuse)
    done, report = run("--tokens", 3)
    assert done.status == 0 and "No torch_npu time: aclnnQuantMatmul" in done.out
    assert "not compared with torch_npu at 3 tokens" in report["verdict"]


def test_faults_of_the_installation_and_of_the_compile_reach_the_report(run, monkeypatch):
    monkeypatch.setattr(on_chip, "findings", lambda index: [Finding("bisheng", "not on PATH", "Set CANN up.")])
    monkeypatch.setattr(npu, "peak_bytes", lambda call: (_ for _ in ()).throw(RuntimeError("_Map_base::at")))
    done, report = run()
    assert done.status == 1 and "bisheng needs mending" in report["verdict"] and "_Map_base::at" in report["verdict"]


def test_nothing_compiles_where_no_graph_can_be_captured(run, launches, monkeypatch):
    monkeypatch.setenv("TASK_QUEUE_ENABLE", "2")
    done, report = run()
    assert done.status == 1 and "TASK_QUEUE_ENABLE=2" in report["verdict"] and not launches.compiled


def test_a_whole_layer_is_compared_with_the_stock_sequence(run, launches):
    done, report = run("--op", "moe_layer", "--tp", 2, "--tokens", 1)
    assert done.status == 0 and "I=128, shared I=128" in done.out
    assert [(row["mode"], row["stock_us"], sorted(row["errors"])) for row in report["results"]] == [
        (mode, 100, ["experts", "experts (torch_npu)"]) for mode in ("replay", "eager")
    ]
    assert any("place_results" in launch.named for launch in launches)
