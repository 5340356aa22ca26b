"""The plugin keeps no tensor that a sleep could lose, and reads each option when and where the stock layer does."""

import gc
import sys
from unittest import mock

import pytest
import torch
from deployments import ALL, DEPLOYMENTS, DP, ROUTER
from vllm.config import get_current_vllm_config

from harness import RELEASE
from harness.checkpoints import checkpoint
from harness.comparison import run
from harness.server import batches_of, runner_with, serve
from pypto_moe.interfaces.model.comparison import row_error
from pypto_moe.interfaces.ops import formats
from pypto_moe.tools.workloads.accuracy import STOCK_FFN_TOLERANCE

PLUGIN = "pypto_moe.interfaces.vllm_plugin", "pypto_moe.interfaces.serving"


def kept_tensors(deployment):
    """Those in the plugin's objects, globals and caches. The search does not enter vLLM's objects."""
    modules = [module for name, module in sys.modules.items() if name.startswith(PLUGIN)]
    waiting = [deployment, *(value for each in modules for name, value in vars(each).items() if name[:2] != "__")]
    seen = {}
    while waiting:
        item = waiting.pop()
        is_ours = str(getattr(item, "__module__", "")).startswith(PLUGIN)
        if id(item) not in seen and (is_ours or type(item) in (dict, list, tuple)):
            waiting += gc.get_referents(item)
        seen[id(item)] = item
    return [item for item in seen.values() if type(item) is torch.Tensor]


def test_a_sleep_finds_no_tensor_to_discard(ranks):
    """Nor can a captured graph then read one."""

    def served():
        server = serve(checkpoint("glm4_moe"), "1", **DP)
        return run(server).kernels, kept_tensors(server.deployment)

    assert ranks(served) == [(["moe_fusion"], [])] * 2


if RELEASE >= "0.35":

    def test_with_the_shared_expert_in_megamoe_the_top_k_applies_the_factor(ranks):
        """MegaMoe needs an NPU. The other fused exchange runs here, so both results are the routed part alone."""
        runner = runner_with(
            lambda block: vars(block.experts.ascend_shared_experts).update(megamoe_shared_weights_ready=True)
        )
        arguments = DEPLOYMENTS["fused_mc2"].arguments | {"runner": runner}

        def served():
            model = checkpoint("glm4_moe")
            stock, ours = (run(serve(model, switches, **arguments)) for switches in ("", "1"))
            server = serve(model, "1", **arguments | batches_of(2) | {"max_num_seqs": 2})
            server.start()
            return stock, ours, {launch.keywords["routing"].factor for launch in server.launches}

        for stock, ours, factors_at_start_up in ranks(served):
            assert stock.ran - ours.ran == set(ROUTER)
            assert row_error(ours.result, stock.result) < STOCK_FFN_TOLERANCE
            assert factors_at_start_up == {2.5}


if RELEASE >= "0.30":

    @pytest.mark.parametrize("model_type", ["minimax_m3", "deepseek_v3"])
    def test_block_fp8_rounds_its_scales_as_stock_does(model_type):
        """After the load, this scheme's weights are MXFP8 ones. Only MiniMax-M3 rounds the scales up."""
        from vllm_ascend.quantization.methods.w8a8.fp8_block import AscendFp8BlockLinearMethod

        def in_block_fp8(block):
            with mock.patch.object(get_current_vllm_config().model_config.hf_text_config, "model_type", model_type):
                for linear in (block.shared_experts.gate_up_proj, block.shared_experts.down_proj):
                    linear.quant_method.quant_method = AscendFp8BlockLinearMethod((128, 128))

        with mock.patch.object(formats, "has_mx", lambda chip: chip.is_950):
            server = serve(
                checkpoint("minimax_m3", "FLOAT", "W8A8_MXFP8"), "1", runner=runner_with(in_block_fp8), chip="A5"
            )
        assert f"in one launch: {', '.join(ALL)}" in server.summary()
        assert server.deployment.takeovers[0].bound["ours"].shared.keywords()["mx_round_up"] == (
            model_type == "minimax_m3"
        )
