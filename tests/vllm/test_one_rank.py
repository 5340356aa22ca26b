"""The real MoE blocks with our kernels, against the stock layer and transformers."""

import pytest
import torch
from vllm.config import CUDAGraphMode

from harness import RELEASE
from harness.checkpoints import checkpoint, clear_tokens
from harness.comparison import W8A8_TOLERANCE, assert_close
from harness.server import MAX_TOKENS, graphs, serve
from pypto_moe.interfaces.model.comparison import row_error
from pypto_moe.interfaces.runtime import dispatch
from pypto_moe.interfaces.runtime.npu import schedules
from pypto_moe.interfaces.serving import self_check
from pypto_moe.kernels.catalog import OUTPUT

SEPARATE = ["gate", "ffn_shared_expert_quant", "select_experts"]

LINEARS = "w13", "w13_scale", "w2", "w2_scale"


@pytest.mark.parametrize(
    ("family", "switches", "kernels"),
    [
        ("glm4_moe", "1", ["moe_fusion"]),
        ("glm4_moe", "1,fused_experts", ["moe_fusion", "experts_plan", "experts_sorted"]),
        ("glm4_moe", "1,gate,select_experts,-moe_fusion", SEPARATE),
        ("glm4_moe", "1,-moe_fusion", ["ffn_shared_expert_quant"]),
        ("glm4_moe", "gate", ["gate"]),
        ("glm4_moe", "select_experts", ["select_experts"]),
        ("glm4_moe", "ffn_shared_expert_quant", ["ffn_shared_expert_quant"]),
        ("glm4_moe", "fused_experts", ["experts_plan", "experts_sorted"]),
        ("deepseek_v3", "1,gate,select_experts,-moe_fusion", SEPARATE),
        ("qwen3_moe", "1,gate,select_experts,-moe_fusion", ["gate", "select_experts"]),
        ("qwen3_moe", "select_experts,fused_experts", ["select_experts", "experts_plan", "experts_sorted"]),
    ],
)
def test_matches_stock_and_transformers(family, switches, kernels):
    model = checkpoint(family)
    x = clear_tokens(model.block, 7)
    stock = serve(model, "")(x)
    server = serve(model, switches)
    assert_close(server(x), stock, model.block, x)
    assert server.kernels == kernels


@pytest.mark.parametrize("switches", ["1", "select_experts"])
def test_a_layer_can_be_run_outside_its_block(switches):
    model = checkpoint("glm4_moe")
    server, x = serve(model, switches), clear_tokens(model.block, 7)
    with dispatch.intercept(server.interpret):
        assert torch.equal(self_check.run(server.deployment.takeovers[0], x, "ours"), server(x))


def test_fp16():
    """The stock shared expert would hand torch_npu an fp16 scale, which it does not take."""
    model = checkpoint("glm4_moe")
    x = clear_tokens(model.block, 3, torch.float16)
    server = serve(model, "1,fused_experts", dtype="float16")
    guard = 2.5 if RELEASE.startswith("0.30") else 1  # against overflow, it divides the block by the routed factor
    assert row_error(server(x) * guard, model.block(x[None].float())[0]) < W8A8_TOLERANCE
    assert server.kernels == ["moe_fusion", "experts_plan", "experts_sorted"]


def test_kernels_read_the_loaded_weights():
    model = checkpoint("glm4_moe")
    server = serve(model, "1,fused_experts")
    server(clear_tokens(model.block, 3), aclgraph_runtime_mode=CUDAGraphMode.FULL)
    loaded = {parameter.data_ptr() for parameter in server.block.parameters()}
    fusion, experts = server.launches
    assert {fusion.tensors[name].data_ptr() for name in ("gate_weight", *LINEARS)} <= loaded
    assert {experts.tensors[name].data_ptr() for name in LINEARS} <= loaded


@pytest.mark.parametrize("family", ["glm4_moe", "deepseek_v3"])
def test_compiles_as_one_graph(family):
    model = checkpoint(family)
    torch.compiler.reset()
    server, x = serve(model, "1"), clear_tokens(model.block, 3)
    eager = server(x)
    assert torch.equal(server(x, block=torch.compile(server.block, fullgraph=True, backend="eager")), eager)
    assert server.kernels == ["moe_fusion"]


def test_each_set_of_switches_has_compiled_graphs_of_its_own():
    servers = (serve(checkpoint("glm4_moe"), switches) for switches in ("", "1", "select_experts", "1"))
    off, on, routing, again = (server.worker.model_runner.key_of_compiled_graphs for server in servers)
    assert on == again and len({off, on, routing}) == 3


@pytest.mark.parametrize(("family", "switches"), [("glm4_moe", "1,fused_experts"), ("qwen3_moe", "select_experts")])
def test_every_variant_is_compiled_before_the_kv_cache_is_sized(monkeypatch, family, switches):
    def variants(launches):
        return {
            (launch.kernel, *launch.keywords.values(), *(tensor.dtype for tensor in launch.arguments()))
            for launch in launches
        }

    server, launches, before_capture = serve(checkpoint(family), switches, **graphs()), [], []
    monkeypatch.setattr(self_check, "require_match", lambda *arguments: None)  # no launch below computes anything
    server.worker.model_runner.profile_run.side_effect = lambda **_: before_capture.extend(launches)
    with dispatch.intercept(launches.append):
        server.worker.determine_available_memory()
    launches.clear()
    monkeypatch.setattr(self_check, "require_replay", lambda *arguments: None)
    server.start(launches.append)
    for count, is_captured in [(2, True), (4, True), *((count, False) for count in range(1, MAX_TOKENS + 1))]:
        with (
            server.batch(count),
            schedules.as_captured(is_captured),
            dispatch.intercept(lambda launch: launches.append(launch) or _zero(launch)),
        ):
            server.block(torch.zeros(count, 192, dtype=torch.bfloat16))
    assert launches and variants(launches) <= variants(before_capture)


def _zero(launch):
    for output in launch.having(OUTPUT).values():
        output.zero_()
