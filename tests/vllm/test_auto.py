"""`PYPTO_MOE_VLLM=auto`, with timings injected into the device's clock."""

import contextlib
import json
import os
from unittest import mock

import pytest
import torch
from deployments import A3, DEPLOYMENTS, DP, TP, names
from vllm.config import CUDAGraphMode

from harness import RELEASE, device
from harness.checkpoints import checkpoint
from harness.comparison import run
from harness.server import batches_of, graphs, serve
from harness.sweeps import same_on_every_release
from harness.timed import start, stored
from pypto_moe.interfaces.runtime import files
from pypto_moe.interfaces.serving import stored_timings
from pypto_moe.interfaces.serving.choices import Choices


def ours_at(server, sizes, mode=CUDAGraphMode.NONE):
    """The sizes at which a batch launches our kernel."""

    def launches(tokens):
        server(torch.zeros(tokens, 192, dtype=torch.bfloat16), aclgraph_runtime_mode=mode)
        return server.kernels

    return [tokens for tokens in sizes if launches(tokens)]


def test_ours_serves_only_where_it_wins():
    replay, eager = {2: 80, 4: 99.5, 8: 90}, {1: 120, 3: 90, 7: 90, 15: 110, 16: 90}
    server = start(lambda way, tokens, replayed: (replay if replayed else eager).get(tokens, 0))
    assert ours_at(server, (2, 4, 8), CUDAGraphMode.FULL) == [2, 8]
    with device.capturing(graph := device.Graph()):  # 0.30's second runner captures whole graphs with the mode NONE
        assert ours_at(server, (2, 4, 8)) == [2, 8]
    graph.reset()
    assert ours_at(server, range(1, 17)) == [3, 4, 5, 6, 7, 16]
    assert not device.Graph.alive
    table, summary = (record.getMessage().partition("\n  This took")[0].splitlines() for record in server.said)
    assert [line.split() for line in table[1:4]] == [
        ["tokens", "stock", "ours", "chosen"],
        ["replay", "2", "100.0", "80.0", "ours"],
        ["replay", "4", "100.0", "99.5", "stock"],
    ]
    assert summary[3:] == [
        "    faster, and so used, at 2 of 3 replay sizes",
        "    faster, and so used, at 3 of 5 eager sizes",
    ]


@same_on_every_release
def test_a_figure_is_the_median_for_one_layer():
    eager_calls = iter(range(10**6))
    server = start(lambda *_: 5000 if next(eager_calls) % 20 == 0 else 50, changes={"num_hidden_layers": 4})
    rows = [line.split()[2:] for line in server.said[0].getMessage().splitlines() if line.startswith("  eager")]
    assert rows == [["100.0", "50.0", "ours"]] * 5


@same_on_every_release
def test_if_ours_never_wins():
    server = start(lambda *_: 101)
    assert server.logged().endswith("layer 1: stock\n    the stock ops were as fast or faster at every size")
    assert ours_at(server, (1, 4)) == []


def test_without_graphs_nothing_is_captured():
    server = start(lambda way, tokens, replayed: 1 / 0 if replayed else 50, enforce_eager=True, compilation_config={})
    assert "replay" not in server.logged() and ours_at(server, (1, 16)) == [1, 16]


def test_only_auto_measures():
    server = start(lambda *_: 500, "1")
    assert ours_at(server, (1, 16)) == [1, 16] and not stored()


def test_the_overlap_is_kept_unless_ours_is_faster():
    def cost(way, tokens, replayed):
        return {"ours": 90, "fused": 80 if tokens == 2 else 95}[way if way == "fused" else "ours"]

    server = start(cost, ascend={"multistream_overlap_shared_expert": True})
    for tokens, overlaps in ((2, False), (4, True)):
        assert ours_at(server, [tokens], CUDAGraphMode.FULL)
        assert any(is_apart for _, is_apart in server.stock_calls) == overlaps


@same_on_every_release
def test_a_restart_reads_the_result():
    first = start(lambda way, tokens, replayed: 50 if tokens <= 7 else 200)
    (path,) = stored()
    record = json.loads(path.read_text())
    assert record["format"] == 1 and record["stamp"]["versions"]["torch"] and f"kept in {path}" in first.logged()
    again = start(lambda *_: 500, fresh=False)
    assert ours_at(again, (1, 7, 8)) == [1, 7] and f"read from {path}" in again.logged()


@same_on_every_release
def test_a_restart_compiles_only_what_won():
    start(lambda way, tokens, replayed: 50 if tokens == 4 else 200)
    again = start(lambda *_: 50, fresh=False)
    assert {(len(launch.first), launch.options["keeps_schedule"]) for launch in again.launches} == {(4, True)}
    start(lambda *_: 200)
    assert start(lambda *_: 50, fresh=False).launches == []


def _rewritten(change):
    (path,) = stored()
    path.write_text(change(path.read_text()))
    return contextlib.nullcontext()


@same_on_every_release
@pytest.mark.parametrize(
    ("change", "arguments"),
    [
        pytest.param(lambda: _rewritten(lambda text: text[:200]), {}, id="cut-short"),
        pytest.param(lambda: _rewritten(lambda text: text.replace('"format": 1', '"format": 2')), {}, id="format"),
        pytest.param(lambda: mock.patch.object(stored_timings.environment, "cann", lambda: "9.9"), {}, id="cann"),
        pytest.param(lambda: mock.patch.object(stored_timings.environment, "sources", lambda: "edited"), {}, id="code"),
        pytest.param(lambda: _rewritten(lambda text: text.replace("500.0", "NaN")), {}, id="nan"),
        pytest.param(lambda: _rewritten(lambda text: text.replace("100.0", "-100.0")), {}, id="negative"),
        pytest.param(lambda: mock.patch.dict(os.environ, HCCL_BUFFSIZE="1"), {}, id="variable"),
        pytest.param(lambda: mock.patch.object(stored_timings.tilings, "tables", list), {}, id="tilings"),
        pytest.param(contextlib.nullcontext, {"chip": "A3"}, id="chip"),
        pytest.param(contextlib.nullcontext, graphs(sizes=(2, 4)), id="sizes"),
    ],
)
def test_it_measures_again_after_a_change(change, arguments):
    start(lambda *_: 500)
    with change():
        assert ours_at(start(lambda *_: 50, fresh=False, **arguments), [1]) == [1]


@same_on_every_release
def test_a_cache_that_cannot_be_written():
    with mock.patch.object(files, "write_atomically", side_effect=OSError(28, "No space left on device")):
        server = start(lambda *_: 50)
    assert "(No space left on device)" in server.logged() and ours_at(server, [1]) == [1]


@pytest.mark.parametrize("arguments", [TP, DP | A3], ids=["tp", "mc2"])
def test_the_slowest_rank_decides_for_all(ranks, arguments):
    def served():
        slow = torch.distributed.get_rank() == 1
        server = start(lambda way, tokens, replayed: 150 if slow and tokens == 4 else 50, **arguments)
        return ours_at(server, (2, 4, 8), CUDAGraphMode.FULL)

    assert ranks(served) == [[2, 8], [2, 8]]


@pytest.mark.parametrize("name", [name for name in ("dp_allgather", "pcp") if name in names(RELEASE)])
def test_ranks_with_unequal_batches_choose_alike(ranks, name):
    """The batches have 9 and 5 rows, and ours wins only up to 7."""
    _, arguments, *_ = DEPLOYMENTS[name]

    def served():
        model = checkpoint("deepseek_v3")
        stock, server = run(serve(model, "", **arguments)), serve(model, "1", **arguments)
        timed = {7: {"stock": 100, "ours": 50}, 15: {"stock": 100, "ours": 150}}
        server.deployment.takeovers[0].serve(Choices("ours", timings={"eager": timed}))
        ours = run(server)
        return ours.kernels, ours.result.equal(stock.result)

    assert ranks(served) == [([], True)] * 2


def test_a_restart_compiles_for_a_short_batch_beside_a_long_one(ranks):
    """Ours wins only at 65 tokens, and so also serves the other rank's 3."""

    def served():
        def variants():
            return {str((launch.keywords, launch.options)) for launch in server.launches}

        arguments, sizes = DP | batches_of(65) | {"enforce_eager": True, "compilation_config": {}}, [65, 3]
        for fresh in (True, False):
            server = start(lambda way, tokens, replayed: 50 if tokens == 65 else 200, fresh=fresh, **arguments)
        compiled = variants()
        server(torch.zeros(sizes[torch.distributed.get_rank()], 192, dtype=torch.bfloat16), tokens_across_dp=sizes)
        return server.kernels, variants() <= compiled

    assert ranks(served) == [(["moe_fusion"], True)] * 2


@same_on_every_release
def test_a_rank_that_has_lost_the_result_gets_it_from_the_others(ranks):
    def served():
        start(lambda *_: 50, **TP)
        server = start(lambda *_: 500, fresh=torch.distributed.get_rank() == 0, **TP)
        return ours_at(server, [1]), len(stored())

    assert ranks(served) == [([1], 1), ([1], 1)]


def test_a_capture_that_fails_on_one_rank(ranks):
    def served():
        @contextlib.contextmanager
        def capturing(graph):
            with device.capturing(graph):
                yield
            if torch.distributed.get_rank() == 1 and graph.us == 50:
                raise RuntimeError("no Notify id")

        with mock.patch.object(torch.npu, "graph", capturing):
            server = start(lambda *_: 50, **TP)
        return server.logged(), ours_at(server, [1]), len(device.Graph.alive), stored()

    (log, *first), (_, *second) = ranks(served)
    assert "capturing 2 tokens failed on rank 1: RuntimeError: no Notify id" in log and first == second == [[], 0, []]
