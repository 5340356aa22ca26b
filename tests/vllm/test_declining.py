"""What the plugin leaves stock, and what its summary says."""

from importlib import metadata

import pytest
import torch

from harness.checkpoints import checkpoint, clear_tokens
from harness.server import serve


def summary(server):
    (record,) = server.log
    return record.getMessage()


def assert_stock(server, reason):
    assert reason in summary(server)
    assert "forward" not in vars(server.block)
    assert all("apply" not in vars(getattr(module, "quant_method", module)) for module in server.block.modules())


@pytest.mark.parametrize("value", ["", "0"])
def test_off(value):
    model = checkpoint("glm4_moe")
    server = serve(model, value)
    server(clear_tokens(model.block, 3))
    assert server.log == [] and server.kernels == []


def test_one_summary_names_the_layers():
    server = serve(checkpoint("glm4_moe", num_hidden_layers=4), "1")
    assert summary(server) == "pypto-moe replaces 3 of 3 MoE layers\n  layers 1-3: moe_fusion"


def test_another_version(monkeypatch):
    real = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: "0.24.0rc1" if name == "vllm-ascend" else real(name))
    assert_stock(serve(checkpoint("glm4_moe"), "1"), "supports vllm-ascend 0.23.0, not 0.24.0rc1")


def test_lora():
    assert_stock(serve(checkpoint("glm4_moe"), "1", enable_lora=True), "LoRA is on")


def test_another_quantisation():
    assert_stock(serve(checkpoint("glm4_moe", quantized=()), "1"), "not W8A8_DYNAMIC")


def test_a_16_bit_shared_expert_stays_stock():
    model = checkpoint("glm4_moe", quantized=(".experts.",))
    server = serve(model, "1")
    assert torch.isfinite(server(clear_tokens(model.block, 3))).all() and server.kernels == ["gate", "select_experts"]
    assert "not moe_fusion: the shared expert uses AscendUnquantizedLinearMethod" in summary(server)
