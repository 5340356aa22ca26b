"""Weights in the layouts that vLLM-Ascend gives them on request, or on a 950. A launch reads them where they are."""

from unittest import mock

import pytest
from deployments import ALL, ROUTER

from harness import RELEASE, launcher
from harness.checkpoints import checkpoint, clear_tokens
from harness.comparison import assert_replaces, run, tokens
from harness.server import serve
from pypto_moe.interfaces.model.comparison import row_error
from pypto_moe.interfaces.ops import formats
from pypto_moe.interfaces.runtime import dispatch, npu
from pypto_moe.kernels.chips import ASCEND_950

MX_TOLERANCE = 0.05  # the stock ops round to bf16 before they quantise again, which moves some values by a step of fp8


@pytest.mark.parametrize(("family", "steps"), [("qwen3_moe", ROUTER), *[("deepseek_v3", ALL)] * (RELEASE >= "0.35")])
def test_nz_gate(family, steps):
    """Earlier releases leave DeepSeek's gate ND."""
    model, nz = checkpoint(family), {"weight_nz_mode": 2}
    stock = run(serve(model, "", nz))
    server = serve(model, "1", nz)
    assert_replaces(steps, [(tokens(model, 0), stock, run(server))], family)
    gate = server.on_device["gate_weight"]
    assert npu.is_nz(gate) and gate.data_ptr() == server.block.gate.weight.data_ptr()


@pytest.mark.parametrize("family", ["glm4_moe", *["minimax_m3", "kimi_k3"] * (RELEASE >= "0.30")])
def test_mxfp8_shared(family):
    """PyPTO 0.2.0 cannot compile this launch, so there the test ends where the device would take over."""
    can_run, model = formats.has_mx(ASCEND_950), checkpoint(family, "FLOAT", "W8A8_MXFP8")
    x, arrived = clear_tokens(model.block, 3), {}
    with mock.patch.object(formats, "has_mx", lambda chip: chip.is_950):
        server = serve(model, "1", chip="A5")
        assert "in one launch: gate, top-k, shared expert" in server.summary()
        bound = server.deployment.takeovers[0].bound["ours"]
        with dispatch.intercept(lambda launch: arrived.update(launcher.send(launch)), npu.chip()):
            bound.moe_fusion(x)
    shared = server.block.shared_experts
    for name, linear in (("w13", shared.gate_up_proj), ("w2", shared.down_proj)):
        assert arrived[name].data_ptr() == linear.weight.data_ptr()
        assert arrived[f"{name}_scale"].data_ptr() == linear.weight_scale.data_ptr()
    if can_run:
        with dispatch.intercept(server.interpret, npu.chip()):
            assert row_error(bound.moe_fusion(x)[2], shared(x)) < MX_TOLERANCE
