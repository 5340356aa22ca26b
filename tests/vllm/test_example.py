"""examples/vllm_glm_block.py, in vLLM's own model and beside its own block."""

import runpy
from pathlib import Path
from unittest import mock

import pytest
from deployments import A3, EP, TP

from harness.checkpoints import checkpoint
from harness.comparison import assert_close, run, tokens
from harness.server import serve

EXAMPLE = str(Path(__file__).parents[2] / "examples/vllm_glm_block.py")


def stock_and_example(arguments):
    model = checkpoint("glm4_moe")
    stock = run(serve(model, "", **arguments))
    with mock.patch("vllm.model_executor.models.glm4_moe.Glm4MoE", runpy.run_path(EXAMPLE)["Glm4MoeBlock"]):
        return stock, run(serve(model, "", **arguments))


@pytest.mark.parametrize(
    "arguments",
    [{}, TP, TP | EP | A3, TP | EP | {"ascend": {"enable_shared_expert_dp": True}}],
    ids=["alone", "tp", "mc2", "shared-expert-dp"],
)
def test_it_matches_the_stock_block(ranks, arguments):
    model = checkpoint("glm4_moe")
    for stock, ours in ranks(stock_and_example, arguments) if arguments else [stock_and_example(arguments)]:
        assert ours.kernels == ["moe_fusion"] and not ours.ran
        assert_close(ours.result, stock.result, model.block, tokens(model, 0))
