"""What the plugin leaves stock, and what its summary says."""

import sys
from unittest import mock

import pytest
import torch
from vllm import envs

from harness.checkpoints import checkpoint, clear_tokens
from harness.server import runner_with, serve, switched
from pypto_moe.interfaces.model.comparison import row_error
from pypto_moe.interfaces.vllm_plugin import entry, releases
from pypto_moe.interfaces.vllm_plugin.worker import attach
from pypto_moe.tools.workloads.accuracy import STOCK_FFN_TOLERANCE


def assert_stock(server, reason):
    assert reason in server.summary()
    assert not (server.deployment and server.deployment.takeovers) and "forward" not in vars(server.block.gate)


@pytest.mark.parametrize("value", ["", "0"])
def test_off(value):
    model = checkpoint("glm4_moe")
    server = serve(model, value)
    server(clear_tokens(model.block, 3))
    assert server.summary() == "" and server.kernels == []


def test_one_summary_names_the_layers():
    server = serve(checkpoint("glm4_moe", num_hidden_layers=4), "1")
    assert (
        server.summary() == "pypto-moe replaces 3 of 3 MoE layers\n  layers 1-3: moe_fusion\n"
        "    in one launch: gate, top-k, shared expert"
    )


def test_an_unknown_release_goes_ahead(monkeypatch):
    monkeypatch.setattr(entry, "metadata", mock.Mock(version={"vllm-ascend": "0.99.1+vendor"}.get))
    summary = serve(checkpoint("glm4_moe"), "1").summary()
    assert "untried with vllm-ascend 0.99.1+vendor" in summary and "layer 1: moe_fusion" in summary


def test_an_unknown_release_with_a_renamed_name_stays_stock(monkeypatch):
    from vllm_ascend.ops.fused_moe.moe_comm_method import MoECommMethod

    monkeypatch.delattr(MoECommMethod, "fused_experts")
    assert_stock(serve(checkpoint("glm4_moe"), "1"), "this vllm-ascend lacks vllm_ascend.ops.fused_moe.moe_comm_method")


def test_an_unknown_release_whose_import_fails_stays_stock(monkeypatch):
    monkeypatch.setitem(sys.modules, releases.find().__name__, None)
    assert_stock(serve(checkpoint("glm4_moe"), "1"), "replaces no MoE layer: import of")


def test_the_gate_alone_is_not_worth_a_launch():
    server = serve(checkpoint("deepseek_v4_hashed", shared="FLOAT"), "1", runner=runner_with(other_activation))
    assert_stock(server, "it would replace the gate alone")


def test_ray_is_told_of_our_variable():
    with switched("auto"):
        assert envs.environment_variables["PYPTO_MOE_VLLM"]() == "auto"


def test_lora():
    assert_stock(serve(checkpoint("glm4_moe"), "1", enable_lora=True), "LoRA is on")


def test_our_experts_need_w8a8():
    server = serve(checkpoint("glm4_moe", "W4A8_DYNAMIC"), "1,fused_experts")
    assert server.summary().endswith("not fused_experts: the experts are neither W8A8_DYNAMIC nor 16-bit")


def test_a_declined_layer_is_stock_again():
    model = checkpoint("glm4_moe")
    x = clear_tokens(model.block, 3)
    stock, server = serve(model, "")(x), serve(model, "1")
    server.deployment.takeovers[0].decline("it was slower")
    assert server(x).equal(stock) and server.kernels == []
    assert server.summary() == "pypto-moe replaces 0 of 1 MoE layers\n  layer 1: stock\n    it was slower"


def _logits(block, x):
    logits = block.gate(x.float())
    return logits[0] if isinstance(logits, tuple) else logits


def with_forward(forward):
    def change(block):
        block.__class__ = type("NewBlock", (type(block),), {"forward": forward})

    return change


def biased_gate(block):
    block.gate.bias = torch.nn.Parameter(torch.linspace(-0.1, 0.1, 16))


def other_activation(block):
    block.shared_experts.act_fn.forward = lambda x: torch.nn.functional.gelu(x.chunk(2, 1)[0]) * x.chunk(2, 1)[1]


def hidden_clamp(block):
    activation = block.shared_experts.act_fn
    activation.forward = lambda x, forward=activation.forward: forward(x.clamp(max=10))


def fragile_activation(block):
    block.shared_experts.act_fn.forward = lambda x: x.unflatten(1, (2, 128 + len(x) - 3)).prod(1)  # for 3 tokens only


NOT_STRAIGHT = "NewBlock does not take its logits straight from a floating-point gate"
CHANGES = {  # to GLM's block, and what the summary then says
    "new class": (with_forward(lambda self, x: 2 * self.experts(x, _logits(self, x))), "layer 1: moe_fusion"),
    "scaled logits": (with_forward(lambda self, x: self.experts(x, 2 * _logits(self, x))), NOT_STRAIGHT),
    "other input": (with_forward(lambda self, x: self.experts(x, _logits(self, x.relu()))), NOT_STRAIGHT),
    "logits used twice": (
        with_forward(lambda self, x: self.experts(x, logits := _logits(self, x)) * logits[:, :1]),
        NOT_STRAIGHT,
    ),
    "biased gate": (biased_gate, "the gate is not a plain product with its weight"),
    "other activation": (other_activation, "the shared expert stays stock: its activation is none that we have"),
    "fails the probe": (fragile_activation, "stock\n    it could not be examined: RuntimeError"),
    "hidden clamp": (hidden_clamp, "the shared expert stays stock: its activation is none that we have"),
}


@pytest.mark.parametrize("case", CHANGES)
def test_a_block_is_judged_by_what_it_computes(case):
    (change, verdict), model = CHANGES[case], checkpoint("glm4_moe", shared="FLOAT")
    x, runner = clear_tokens(model.block, 3), runner_with(change)
    stock, server = serve(model, "", runner=runner)(x), serve(model, "1", runner=runner)
    assert verdict in server.summary()
    assert row_error(server(x), stock) < STOCK_FFN_TOLERANCE
    assert server.kernels == (["moe_fusion"] if "moe_fusion" in server.summary() else [])


def test_elastic_expert_parallelism():
    worker = mock.Mock(spec=["vllm_config", "load_model"], get_model=torch.nn.Module)
    worker.vllm_config.parallel_config.enable_elastic_ep = True
    server, stock_load = serve(checkpoint("glm4_moe"), ""), worker.load_model
    attach(worker, None, ("moe_fusion",), measures=False)
    worker.load_model()
    assert "enable_elastic_ep" in server.logged() and stock_load.called and not hasattr(worker, "pypto_moe")
