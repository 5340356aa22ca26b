"""Runs a layer with our ops and with the stock ones on the same tokens, and compares the results."""

import functools
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from pypto_moe.interfaces.model.comparison import row_error, row_errors
from pypto_moe.interfaces.runtime import npu
from pypto_moe.interfaces.serving.peers import Peers
from pypto_moe.interfaces.serving.trial import STOCK, UNROUNDED, TrialLayer, Unfit

TOLERANCE = 0.05  # the stock ops keep bf16 between them and quantise a little differently, which makes up to 3.5%
DRAWS = 2


@torch.inference_mode()
def run(layer: TrialLayer, x: Tensor, way: str) -> Tensor:
    with layer.batch(len(x)):
        return layer.call(x, way)


def _errors(layer: TrialLayer, way: str, tokens: int) -> tuple[float, float]:
    """The relative errors of the median row and of the worst, leaving out rows that only a tie sets apart.

    A stock gate may round its logits, which sends some tokens to other experts. So a row may match the stock layer on
    unrounded logits instead. The few ties that remain do not hit the same row in two draws, as a kernel's fault does.
    """
    plain, closest = [], []
    for seed in range(DRAWS):
        x = layer.example(tokens, seed)
        ours = run(layer, x, way)
        with layer.baseline(way, tokens):
            stock, unrounded = run(layer, x, STOCK), run(layer, x, UNROUNDED)
        plain.append(row_errors(ours, stock))
        closest.append(plain[-1].minimum(row_errors(ours, unrounded)))
    if not len(plain[0]):  # this rank's share is all padding
        return 0, 0
    return torch.cat(plain).median().item(), torch.stack(closest).amin(0).max().item()


def require_match(layer: TrialLayer, way: str, batches: Iterable[int], peers: Peers) -> None:
    """Raises Unfit, on every rank, if the two differ on any."""
    for tokens in batches:
        figures = peers.attempt(functools.partial(_errors, layer, way, tokens), f"a batch of {tokens} tokens")
        median, worst = map(max, zip(*figures, strict=True))
        if max(median, worst) > TOLERANCE:
            raise Unfit(
                f"on {tokens} tokens our result is off the stock one by {median:.1%} in the median row and "
                f"{worst:.1%} in the worst, and {TOLERANCE:.0%} is allowed"
            )


@torch.inference_mode()
def _replay_error(layer: TrialLayer, way: str, tokens: int) -> float:
    runtime, worst = npu.backend().npu, 0.0
    for (op, inputs), (_, others) in zip(*(layer.launches(way, tokens, seed) for seed in range(2)), strict=True):
        graph = runtime.NPUGraph()
        try:
            with runtime.graph(graph):
                replayed = op(*inputs)
            for tensor, other in zip(inputs, others, strict=True):
                tensor.copy_(other)
            graph.replay()
            pairs = zip(tree_leaves(replayed), tree_leaves(op(*others)), strict=True)
            worst = max([worst, *(row_error(ours, direct) for ours, direct in pairs if ours is not None)])
        finally:
            graph.reset()
    return worst


def require_replay(layer: TrialLayer, way: str, batches: Iterable[int], peers: Peers) -> None:
    """Replayed on other inputs, each launch must give what the same variant gives when it is called on those."""
    for tokens in batches:
        step = functools.partial(_replay_error, layer, way, tokens)
        with layer.batch(tokens):
            worst = max(peers.attempt(step, f"replaying {tokens} tokens", exchanges=False))
        if worst:
            raise Unfit(f"on {tokens} tokens a replayed graph is off the direct call by {worst:.1%} in the worst row")
