"""Puts our ops into one loaded MoE layer, and keeps the stock ones at hand.

The layer's own code still runs, less the steps that we have done. So the exchange of tokens between ranks, the
scaling and the sum of the shared and routed results, and their all-reduce stay vLLM-Ascend's.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_tp_group
from vllm.forward_context import get_forward_context

import pypto_moe
from pypto_moe.interfaces.vllm_plugin.choices import STOCK
from pypto_moe.interfaces.vllm_plugin.layer import Layer, Steps, swapped
from pypto_moe.interfaces.vllm_plugin.layout import Layout
from pypto_moe.interfaces.vllm_plugin.plan import Plan
from pypto_moe.interfaces.vllm_plugin.probing import random_tokens

UNROUNDED = "unrounded"  # the stock ops on fp32 logits, for the self-check alone


def _described(value: Any) -> Any:
    return (value.dtype, *value.shape) if isinstance(value, Tensor) else value


class Takeover:
    def __init__(self, name: str, layer: Layer, plan: Plan, layout: Layout) -> None:
        self.name, self.layer, self.layout = name, layer, layout
        self.ops, self.bound, self.notes = plan
        self.ways = tuple(self.bound)
        # The way for a batch, by its tokens and its graph mode. It must be the same on every rank.
        self.choose: Callable[[int, str], str] = lambda tokens, graph_mode: self.ways[0]
        self.depth = self.ops, [(way, bound.routes, bool(bound.shared)) for way, bound in self.bound.items()]
        self.kind = self._kind()
        self.gate = self.bound["ours"].stock_gate
        self.moves_gate = layer.own_gate is None and not {"moe_fusion", "gate"}.isdisjoint(self.ops)
        if self.moves_gate:
            self.gate.silence()
        layer.install(self._steps)

    def _kind(self) -> str:
        """Layers of one kind run the same kernels, and the same stock ops."""
        layer, deepest = self.layer, self.bound[self.ways[-1]]
        modules = filter(None, (deepest.stock_gate.module, layer.shared, layer.experts))
        weights = [_described(weight) for module in modules for weight in module.parameters()]
        routing = None if any(layer.routing_obstacles().values()) else [*map(_described, layer.routing().values())]
        return str((self.depth, deepest.shared and deepest.shared.swiglu, routing, weights))

    def _steps(self, x: Tensor) -> Steps:
        way = STOCK
        if self.ops:
            way = self.choose(self.layout.release.batch_tokens(), get_forward_context().cudagraph_runtime_mode.name)
        if way == UNROUNDED:
            return Steps(x.float() @ self.gate.module.weight.float().T)
        steps = Steps() if way == STOCK else self.bound[way].steps(self.ops, x)
        return steps._replace(logits=self.gate(x)) if self.moves_gate and steps.logits is None else steps

    def decline(self, reason: str) -> None:
        """Run the stock ops from now on. The gate stays where it is, since graphs may have been compiled."""
        self.ops, self.notes = (), [reason]

    def example(self, tokens: int, seed: int = 0) -> Tensor:
        return random_tokens(self.layer, tokens, self.layer.config.hidden_dim, seed)

    def batch(self, tokens: int) -> Any:
        """The forward context for `call`."""
        return self.layout.forward_context(tokens)

    def call(self, x: Tensor, way: str) -> Tensor:
        """The whole layer on a batch, of which sequence parallelism leaves this rank a share. Every rank must call."""
        real = len(x)
        if self.layout.sequence_parallel:
            group = get_tp_group()
            x = torch.nn.functional.pad(x, (0, 0, 0, -len(x) % group.world_size))
            x = x.chunk(group.world_size)[group.rank_in_group]
            real = max(real - group.rank_in_group * len(x), 0)  # the result for a padding row may hold anything
        x = x.clone()  # the stock layer may free its input
        block_runs_gate = self.layer.own_gate is None and not self.moves_gate
        with swapped(vars(self), "choose", lambda tokens, graph_mode: way):
            return self.layer(x, self.gate(x) if block_runs_gate else x)[:real]

    @torch.inference_mode()
    def run(self, x: Tensor, way: str) -> Tensor:
        with self.batch(len(x)):
            return self.call(x, way)

    @torch.inference_mode()
    def warm_up(self, way: str, captured: Collection[int]) -> None:
        """Compile each kernel for every batch that can come, with no exchange between ranks."""
        for op in self.ops:
            most = max(self.layout.tokens_seen(op, self.layout.max_tokens))
            counts = {count for batch in captured for count in self.layout.tokens_seen(op, batch)}
            rehearse = functools.partial(self.bound[way].rehearse, self.ops, op)
            pypto_moe.warmup(rehearse, self.example(1), max_tokens=most, tokens=counts)
