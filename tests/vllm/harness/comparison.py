"""Runs a deployment stock and with the plugin, and says how near the results must be."""

from typing import NamedTuple
from unittest import mock

import torch
from vllm.distributed import get_dp_group, get_pcp_group

from harness import release
from harness.checkpoints import FAMILIES, LATENT, checkpoint, clear_tokens
from harness.server import serve
from pypto_moe.interfaces.model.comparison import row_error
from pypto_moe.interfaces.serving.choices import Choices
from pypto_moe.tools.workloads.accuracy import STOCK_FFN_TOLERANCE

W8A8_TOLERANCE = 0.05  # transformers does not quantise activations
REAL_TOKENS = 7, 3  # of each data-parallel or context-parallel rank
PADDING = torch.nan, 0  # a row of each follows them: a graph's padding holds anything
TOP_K = {"moe_gating_top_k", "moe_gating_top_k_hash", "npu_moe_gating_top_k"}


def assert_close(ours, stock, block, x):
    assert ours.dtype == stock.dtype
    assert row_error(ours, stock) < STOCK_FFN_TOLERANCE
    assert row_error(ours, block(x[None].float())[0]) < W8A8_TOLERANCE


class Run(NamedTuple):
    result: torch.Tensor  # without the padding
    kernels: list
    stock_calls: list
    ran: set  # the steps that the stock code ran
    summary: str


def run(server):
    """One batch, with other tokens and of another size on each data-parallel or context-parallel rank."""
    x = own_tokens(server.checkpoint)
    padded = torch.cat([x, *(torch.full_like(x[:1], value) for value in PADDING)])
    sizes = [count + len(PADDING) for count in REAL_TOKENS]
    context = {"tokens_across_dp": sizes[: get_dp_group().world_size]}
    if get_pcp_group().world_size > 1:
        padded, context = release.context_parallel_batch(padded, max(sizes))
    with mock.patch("torch.nn.functional.linear", wraps=torch.nn.functional.linear) as linear:
        result = server(padded, real_tokens=len(x), **context)
    products = [call.args[1].shape for call in linear.call_args_list]
    experts, hidden = server.block.gate.weight.shape
    names = {name for name, _ in server.stock_calls}
    ran = {
        "gate": (experts, hidden) in products,
        "top-k": names & TOP_K,
        "shared expert": "npu_quant_matmul" in names
        or any(rows == hidden and columns != LATENT for rows, columns in products),
    }
    steps = {step for step in ran if ran[step]}
    return Run(result[: len(x)], server.kernels, server.stock_calls, steps, server.summary())


def tokens(model, rank):
    return clear_tokens(model.block, sum(REAL_TOKENS)).split(REAL_TOKENS)[rank]


def own_tokens(model):
    return tokens(model, get_dp_group().rank_in_group + get_pcp_group().rank_in_group)


def both_ways(family, formats, arguments, switches="1", way="ours"):
    """This rank's tokens, and its stock run and ours."""
    model = checkpoint(family, *formats)
    stock = run(serve(model, "", **arguments))
    server = serve(model, switches, **arguments)
    for takeover in server.deployment.takeovers if way != "ours" else ():
        takeover.serve(Choices(way))
    return own_tokens(model), stock, run(server)


def assert_replaces(steps, results, family, formats=(), kernels=("moe_fusion",)):
    """On each rank, our kernels ran in place of exactly these steps, and made no difference."""
    for x, stock, ours in results:
        assert (stock.kernels, ours.kernels) == ([], list(kernels)), ours.summary
        assert stock.ran - ours.ran == set(steps), ours.summary
        if FAMILIES[family].is_same_maths:
            assert_close(ours.result, stock.result, checkpoint(family, *formats).block, x)
        else:
            assert row_error(ours.result, stock.result) < STOCK_FFN_TOLERANCE
