"""Notify ids, streams, AI CPUs and memory."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm import envs
from vllm.config import CUDAGraphMode

from harness import RELEASE, device
from harness.checkpoints import checkpoint
from harness.server import WORKSPACE, batches_of, graphs, serve
from pypto_moe.interfaces.vllm_plugin import device_limits
from pypto_moe.interfaces.vllm_plugin.exchange import most_tokens
from pypto_moe.kernels.chips import ASCEND_910, ASCEND_950

SHORT = batches_of(4)
DEFAULT_SIZES = [1, 2, 4, *range(8, 257, 8)]


def stock_modes(mode, sizes, chip):
    """For GLM-4.5's 89 MoE layers."""
    compilation = mock.Mock(cudagraph_mode=CUDAGraphMode[mode], cudagraph_capture_sizes=sizes)
    config = mock.Mock(
        compilation_config=compilation,
        model_config=mock.Mock(enforce_eager=False),
        speculative_config=None,
        scheduler_config=mock.Mock(max_num_seqs=1000),
    )
    return device_limits.stock_modes(config, 89, chip)


@pytest.mark.parametrize(
    ("mode", "sizes", "chip", "stock"),
    [
        ("FULL_AND_PIECEWISE", DEFAULT_SIZES, ASCEND_910, ["PIECEWISE"]),
        ("FULL_AND_PIECEWISE", DEFAULT_SIZES[:7], ASCEND_910, []),
        ("FULL_AND_PIECEWISE", DEFAULT_SIZES[:8], ASCEND_910, ["PIECEWISE"]),
        ("FULL_AND_PIECEWISE", DEFAULT_SIZES, ASCEND_950, []),
        ("FULL_AND_PIECEWISE", DEFAULT_SIZES, ASCEND_950._replace(streams=2048), ["PIECEWISE"]),
        ("FULL_DECODE_ONLY", DEFAULT_SIZES, ASCEND_910, []),
        ("FULL", range(1, 1000), ASCEND_910, ["FULL"]),
        ("NONE", range(1, 1000), ASCEND_910, []),
    ],
)
def test_graphs_that_do_not_fit(mode, sizes, chip, stock):
    assert list(stock_modes(mode, sizes, chip)) == stock


def test_decode_graphs_end_at_the_largest_decode_step():
    config = serve(checkpoint("glm4_moe"), "", **graphs(sizes=(2, 4, 8, 16))).config
    assert device_limits.captured_sizes(config) == [2, 4]


@pytest.mark.parametrize(
    ("listed", "split", "adapts", "captured"),
    [
        ([1, 2, 4, 6, 8, 10, 24], {}, False, [4, 8, 12]),
        ([1, 4, 5, 6, 8, 10, 12, 14, 16], {"decode_cudagraph_capture_request_sizes": [1, 2, 6]}, False, [4, 8, 16]),
        ([1, 2, 4, 6, 24], {}, True, [1, 2, 4, 6]),
    ],
    ids=["rounded-up", "by-requests", "adaptive"],
)
def test_with_mtp_3_a_decode_graph_holds_whole_requests(listed, split, adapts, captured):
    compilation = mock.Mock(cudagraph_mode=CUDAGraphMode.FULL_DECODE_ONLY, cudagraph_capture_sizes=listed, **split)
    config = mock.Mock(
        compilation_config=compilation,
        model_config=mock.Mock(enforce_eager=False),
        speculative_config=SimpleNamespace(num_speculative_tokens=3, enable_adaptive_verification=adapts),
        scheduler_config=mock.Mock(max_num_seqs=4),
    )
    assert device_limits.captured_sizes(config) == captured


if RELEASE >= "0.35":

    @pytest.mark.parametrize(("chip", "size", "is_stock"), [("A2", 16, True), ("A2", 8, False), ("A3", 16, False)])
    def test_megamoe_between_a2_nodes_stays_stock(monkeypatch, chip, size, is_stock):
        from pypto_moe.interfaces.vllm_plugin.releases import v0_35

        monkeypatch.setattr(v0_35, "use_cann_megamoe", lambda config: True)  # it needs CANN's package of ops
        monkeypatch.setattr(v0_35, "get_ep_group", lambda: mock.Mock(world_size=size))
        summary = serve(checkpoint("glm4_moe"), "1", chip=chip).summary()
        assert ("AI CPUs" in summary, "layer 1: moe_fusion" in summary) == (is_stock, not is_stock)


def test_a_rank_of_context_parallelism_sees_a_share_of_a_batch():
    scheduler = mock.Mock(max_num_batched_tokens=8192, max_num_seqs=16)
    configs = (
        mock.Mock(scheduler_config=scheduler, parallel_config=mock.Mock(prefill_context_parallel_size=n))
        for n in (1, 4)
    )
    assert [most_tokens(config) for config in configs] == [8192, 2048 + 32]


def test_a_stored_startup_plan_is_not_used(monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_STARTUP_PLAN", "1")
    serve(checkpoint("glm4_moe"), "1")
    assert not getattr(envs, "VLLM_ENABLE_STARTUP_PLAN", False)


def test_the_reason_has_the_count_and_the_cure():
    reason = stock_modes("PIECEWISE", DEFAULT_SIZES, ASCEND_910)["PIECEWISE"]
    assert "18,690 of the chip's 8,192 Notify ids" in reason
    assert reason.endswith('set "cudagraph_mode": "FULL_DECODE_ONLY", or capture at most 7 sizes')


def test_such_graphs_run_the_stock_ops():
    """vLLM may settle on its graph mode only after the profile, when it knows its attention backends."""
    server = serve(checkpoint("glm4_moe", num_hidden_layers=4), "1", **SHORT, **graphs())
    settled = {"cudagraph_mode": CUDAGraphMode.FULL_AND_PIECEWISE}
    server.worker.model_runner.profile_run.side_effect = lambda **_: vars(server.config.compilation_config).update(
        settled
    )
    server.start(chip=ASCEND_910._replace(notify_ids=90), profiles=True)
    warning, summary = server.said
    assert warning.levelname == "WARNING"
    assert all("PIECEWISE graphs stay stock: 8 graphs" in record.getMessage() for record in (warning, summary))
    for mode, kernels in {"PIECEWISE": [], "FULL": ["moe_fusion"], "NONE": ["moe_fusion"]}.items():
        server(torch.zeros(4, 192, dtype=torch.bfloat16), aclgraph_runtime_mode=CUDAGraphMode[mode])
        assert server.kernels == kernels


@pytest.mark.parametrize(("arguments", "needed"), [({}, WORKSPACE), (graphs(), 2 * WORKSPACE)])
def test_the_kv_cache_leaves_room_for_pypto(arguments, needed):
    def available(switches):
        server = serve(checkpoint("glm4_moe"), switches, **SHORT, **arguments)
        x = torch.zeros(4, 192, dtype=torch.bfloat16)
        server.worker.model_runner.profile_run.side_effect = lambda **_: (server(x), device.memory.borrow(10**6))
        return server.start(profiles=True)

    assert available("") - available("1") == device.POOL + needed


def test_a_kv_cache_of_a_fixed_size():
    server = serve(checkpoint("glm4_moe"), "1", **SHORT, kv_cache_memory_bytes=2**30)
    assert server.start(profiles=True) == 2**30 and "Leave 96 MiB beside it" in server.logged()
