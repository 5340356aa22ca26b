"""The start-up comparison with the stock layer: sound layers pass it, and planted faults do not."""

import contextlib
import re
import traceback
from datetime import timedelta
from unittest import mock

import pytest
import torch
from deployments import A3, DEPLOYMENTS, DP, TP, names
from vllm.distributed import get_tp_group
from vllm.forward_context import is_forward_context_available

from harness import RELEASE, device, release
from harness.checkpoints import FAMILIES, FORMATS, checkpoint
from harness.comparison import run
from harness.server import Runner, batches_of, graphs, serve
from harness.sweeps import same_on_every_release, sweep_except
from pypto_moe import KernelError
from pypto_moe.interfaces.model.comparison import row_error
from pypto_moe.interfaces.runtime import dispatch
from pypto_moe.interfaces.serving import peers, self_check
from pypto_moe.interfaces.serving.trial import STOCK
from pypto_moe.interfaces.vllm_plugin.releases.common import AscendLayer
from pypto_moe.interfaces.vllm_plugin.takeover import Takeover

SHORT = batches_of(16)


def started(arguments, family="glm4_moe", formats=(), switches="1", handler=lambda server: None):
    server = serve(checkpoint(family, *formats), switches, **SHORT | arguments)
    server.start(handler(server))
    return server.logged(), run(server)


def assert_stock_everywhere(results, stock, reason):
    assert re.search(f"layer 1 will run the stock ops: {reason}", results[0][0])
    for (_, ours), (_, theirs) in zip(results, stock, strict=True):
        assert ours.kernels == [] and ours.result.equal(theirs.result)


@pytest.mark.parametrize("name", sweep_except(names(RELEASE), "tp", "mc2", "flashcomm", "pcp"))
def test_a_sound_deployment_passes(ranks_for, name):
    row = DEPLOYMENTS[name]
    for log, ours in ranks_for(row.arguments)(started, row.arguments | graphs(), row.family, row.formats):
        assert ours.kernels == ["moe_fusion"], log


@pytest.mark.parametrize("family", sweep_except(FAMILIES, "glm4_moe", "deepseek_v4_hashed", "kimi_k3"))
def test_a_sound_family_passes(family):
    log, ours = started({}, family, FORMATS.get(family, ()))
    assert ours.kernels == ["moe_fusion"], log


def test_ties_in_rounded_logits_are_no_mismatch(monkeypatch):
    def rounded(*arguments, linear=torch.nn.functional.linear):
        logits = linear(*arguments)
        return logits.bfloat16().to(logits.dtype)

    monkeypatch.setattr(torch.nn.functional, "linear", rounded)  # 0.23's gate rounds so by itself
    server = serve(checkpoint("qwen3_moe"), "1", **batches_of(255))
    takeover = server.deployment.takeovers[-1]
    xs = [takeover.example(255, seed) for seed in range(self_check.DRAWS)]
    with dispatch.intercept(server.interpret):
        errors = [row_error(self_check.run(takeover, x, "ours"), self_check.run(takeover, x, STOCK)) for x in xs]
        assert max(errors) > 2 * self_check.TOLERANCE  # there are such ties
        with mock.patch.object(self_check, "DRAWS", 1):
            self_check.require_match(takeover, "ours", [255], peers.Peers(get_tp_group().cpu_group))


def lose_the_scaling_factor():
    """Whether the top-k or the layer applies the factor, the routed part comes out as if neither had."""
    routing = AscendLayer.routing_with
    return mock.patch.object(AscendLayer, "routing_with", lambda layer, factor: routing(layer, factor / 2.5))


def miss_the_all_reduce():
    call = Takeover.call

    def faulty(takeover, x, way):
        with mock.patch("torch.distributed.all_reduce") if way == "ours" else contextlib.nullcontext():
            return call(takeover, x, way)

    return mock.patch.object(Takeover, "call", faulty)


@pytest.mark.parametrize("fault", [lose_the_scaling_factor, miss_the_all_reduce])
def test_a_planted_fault_is_caught(ranks, fault):
    def faulty():
        with fault():
            return started(TP)

    figures = r"on 1 tokens our result is off the stock one by \d\d\.\d% in the median row and \d\d\.\d% in the worst"
    assert_stock_everywhere(ranks(faulty), ranks(started, TP, "glm4_moe", (), ""), figures)


def on_last_rank(fault):
    """A handler of launches that lets `fault` at each, on one rank."""

    def handler(server):
        def handle(launch):
            server.interpret(launch)
            if torch.distributed.get_rank() == torch.distributed.get_world_size() - 1:
                fault(launch)

        return handle

    return handler


def does_not_compile(launch):
    raise KernelError("no compiler\nand a long log")


def fails_on_real_tokens(launch):
    """In the middle of a layer, before its exchange. The launches that only compile have a forward context too."""
    is_compiling = any(frame.name == "_compile" for frame in traceback.extract_stack())
    if len(launch.first) == 7 and is_forward_context_available() and not is_compiling:
        raise KernelError("out of memory")


def spoils_a_last_row(launch):
    if len(launch.first) == 15:
        launch.tensors["ffn_res"][-1] = torch.nan


def fails_with_a_kept_schedule(launch):
    if launch.options["keeps_schedule"]:
        raise KernelError("no schedule")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (does_not_compile, "compiling failed on rank 1: KernelError: no compiler"),
        (fails_on_real_tokens, "a batch of 7 tokens failed on rank 1: KernelError: out of memory"),
        (spoils_a_last_row, r"on 15 tokens .* by \d\.\d% in the median row and inf% in the worst"),
        (fails_with_a_kept_schedule, "compiling failed on rank 1: KernelError: no schedule"),
    ],
)
def test_a_fault_on_one_rank_makes_all_stock(ranks, fault, reason):
    def faulty():
        return started(arguments, handler=on_last_rank(fault))

    arguments = DP | A3 | graphs()
    assert_stock_everywhere(ranks(faulty), ranks(started, arguments, "glm4_moe", (), ""), reason)


def test_a_fault_that_shows_only_under_replay_is_caught():
    def handle(launch):
        """Its graph keeps the inputs that it was captured with."""
        stale = launch.with_tensors(hidden_states=launch.first.clone())
        server.interpret(stale if device.Clock.capturing else launch)

    server = serve(checkpoint("glm4_moe"), "1", **SHORT | graphs())
    server.start(handle)
    assert "on 2 tokens a replayed graph is off the direct call" in server.logged() and run(server).kernels == []


def test_start_up_says_what_it_does_and_what_it_costs(monkeypatch):
    monkeypatch.setenv("VLLM_ENGINE_READY_TIMEOUT_S", "0")
    server = serve(checkpoint("glm4_moe"), "1", **SHORT)
    server.start()
    log = "\n".join(record.getMessage() for record in server.log)
    assert "is compiling eager kernels for layer 1" in log and "nearing VLLM_ENGINE_READY_TIMEOUT_S" in log
    assert re.search(r"This took \d+ s of start-up, and 1,024 MiB of the NPU", log)


def test_only_the_faulty_kind_stays_stock():
    def handle(launch):
        return server.interpret(launch) if launch.keywords["routing"].renormalize else does_not_compile(launch)

    class Mixed(Runner):
        def load_model(self):
            super().load_model()
            layer = self.model.model.layers[2].mlp.experts
            (layer if RELEASE == "0.23.0" else layer.router).renormalize = False

    server = serve(checkpoint("glm4_moe", num_hidden_layers=4), "1", runner=Mixed, **SHORT)
    server.start(handle)
    assert server.logged().endswith(
        "replaces 2 of 3 MoE layers\n  layers 1, 3: moe_fusion\n    in one launch: gate, top-k, shared expert\n"
        "  layer 2: stock\n"
        "    compiling failed on rank 0: KernelError: no compiler"
    )


def test_a_layer_that_one_rank_cannot_take_over(ranks):
    def start():
        with mock.patch("vllm.envs.VLLM_BATCH_INVARIANT", torch.distributed.get_rank() == 1, create=True):
            server = serve(checkpoint("glm4_moe"), "1", **TP, **SHORT)
        server.start()
        return server.logged(), run(server).kernels

    (log, first), (_, second) = ranks(start)
    assert "another rank cannot give it the same ops" in log and first == second == []


@same_on_every_release
@pytest.mark.parametrize("others", ["", "auto", "gate"])
def test_a_rank_with_another_setting(ranks, others):
    def start():
        with mock.patch.object(peers, "IN_STEP", timedelta(seconds=3)):
            return started(TP, switches=others if torch.distributed.get_rank() else "1")

    (log, first), (_, second) = ranks(start)
    assert "not every rank has this version and this PYPTO_MOE_VLLM" in log and first.kernels == second.kernels == []


def test_a_rank_that_is_left_alone_stops(ranks):
    def attempt():
        serve(checkpoint("glm4_moe"), "", **TP)
        if torch.distributed.get_rank() == 0:
            with mock.patch.object(peers, "IN_STEP", timedelta(seconds=1)), pytest.raises(RuntimeError) as error:
                peers.Peers(get_tp_group().cpu_group).attempt(lambda: 1 / 0, "a step")
            return str(error.value)

    assert re.search("waited 0:00:01 for the other ranks.*ZeroDivisionError", ranks(attempt)[0])


def test_balancing_does_not_count_our_tokens(ranks):
    def load():
        server = serve(checkpoint("glm4_moe"), "1", **DEPLOYMENTS["eplb"].arguments, **SHORT)
        server.start()
        return release.expert_load(server.block).sum().item()

    assert ranks(load) == [0, 0]
