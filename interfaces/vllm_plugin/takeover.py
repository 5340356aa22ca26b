"""Puts our ops into one loaded MoE layer, and keeps the stock ones at hand.

The layer's own code still runs, less the steps that we have done. So the exchange of tokens between ranks, the
scaling and the sum of the shared and routed results, and their all-reduce stay vLLM-Ascend's.
"""

import contextlib
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.distributed import get_tp_group

from pypto_moe.interfaces.serving.choices import EAGER, Choices
from pypto_moe.interfaces.serving.summary import LayerReport
from pypto_moe.interfaces.serving.trial import STOCK, UNROUNDED, WIDENED
from pypto_moe.interfaces.vllm_plugin.exchange import Exchange
from pypto_moe.interfaces.vllm_plugin.layer import Layer, Steps, swapped
from pypto_moe.interfaces.vllm_plugin.plan import Plan
from pypto_moe.interfaces.vllm_plugin.probing import random_tokens
from pypto_moe.interfaces.vllm_plugin.releases.common import batch_tokens, graph_mode
from pypto_moe.interfaces.vllm_plugin.widening import stock_in_16_bits
from pypto_moe.kernels.tiling.problem import BUCKETS, EAGER_BUCKETS, bucket


class State(NamedTuple):
    """What a layer runs now. It must be the same on every rank."""

    choices: Choices
    notes: tuple[str, ...] = ()  # for the summary
    is_declined: bool = False  # for good


def _described(value: Any) -> Any:
    return (value.dtype, *value.shape) if isinstance(value, Tensor) else value


class Takeover:
    def __init__(self, name: str, layer: Layer, plan: Plan, exchange: Exchange) -> None:
        self.name, self.layer, self.exchange = name, layer, exchange
        self.ops, self.bound = plan.ops, plan.ways
        self.ways = tuple(self.bound)
        self.state = State(Choices(self.ways[0]), tuple(plan.notes))
        self.depth = self.ops, [(way, bound.routes, bool(bound.shared)) for way, bound in self.bound.items()]
        self.model_code = self.bound[self.ways[0]].model_code
        self.kind = self._kind()
        self.gate = self.bound[self.ways[0]].stock_gate
        self.copy = self.bound[self.ways[-1]].copy
        self.hold_copy(self.ways[0] == WIDENED)
        self.moves_gate = layer.own_gate is None and not {"moe_fusion", "gate"}.isdisjoint(self.ops)
        layer.install(self._steps)
        if self.moves_gate:  # last, since nothing can fail after it
            self.gate.silence()

    def _kind(self) -> str:
        """Layers of one kind run the same kernels, and the same stock ops."""
        layer, deepest = self.layer, self.bound[self.ways[-1]]
        modules = filter(None, (deepest.stock_gate.module, layer.shared, layer.experts))
        weights = [_described(weight) for module in modules for weight in module.parameters()]
        is_ours = not any(layer.routing_obstacles().values())
        routing = is_ours and (layer.routing(), _described(layer.router.e_score_correction_bias))
        return str((self.depth, self.model_code, deepest.shared and deepest.shared.activation, routing, weights))

    def _steps(self, x: Tensor) -> Steps:
        way = self.state.choices(batch_tokens(), graph_mode())
        if way == UNROUNDED:
            return Steps(x.float() @ self.gate.module.weight.float().T)
        steps = Steps() if way == STOCK else self.bound[way].steps(self.ops, x, self.exchange.moves_rows())
        return steps._replace(logits=self.gate(x)) if self.moves_gate and steps.logits is None else steps

    def hold_copy(self, is_needed: bool) -> None:
        if self.copy:
            (self.copy.make if is_needed else self.copy.free)()

    def token_range(self, how: str, batch: int) -> int:
        """Batches with the same result here share a compiled variant of the launch that runs the shared expert."""
        (tokens,) = self.bound[self.ways[-1]].tokens_seen("moe_fusion", batch, self.exchange)
        return bucket(tokens, EAGER_BUCKETS if how == EAGER else BUCKETS)

    def serve(self, choices: Choices, notes: Collection[str] = ()) -> None:
        if not self.state.is_declined:
            self.state = State(choices, (*self.state.notes, *notes))

    def decline(self, reason: str) -> None:
        """Run the stock ops from now on. The gate stays where it is, since graphs may have been compiled."""
        self.state = State(Choices(STOCK), (reason,), is_declined=True)
        self.hold_copy(False)

    def report(self) -> LayerReport:
        size = self.copy.nbytes if self.copy else 0
        widened = [f"the shared expert has a widened copy of {size / 2**20:.1f} MiB in each layer"] if size else []
        return LayerReport(() if self.state.is_declined else self.ops, (*self.state.notes, *widened))

    def example(self, tokens: int, seed: int = 0) -> Tensor:
        return random_tokens(self.layer, tokens, self.layer.hidden, seed)

    def batch(self, tokens: int) -> Any:
        """The forward context for `call` and `launches`."""
        return self.exchange.forward_context(tokens)

    def baseline(self, way: str, batch: int) -> contextlib.AbstractContextManager[None]:
        (tokens,) = self.bound[way].tokens_seen("moe_fusion", batch, self.exchange)
        if self.bound[way].reads_copy(tokens):
            return stock_in_16_bits(self.layer.shared, self.layer.config.in_dtype)
        return contextlib.nullcontext()

    def call(self, x: Tensor, way: str) -> Tensor:
        """The whole layer on a batch, of which sequence parallelism leaves this rank a share. Every rank must call."""
        real = len(x)
        if self.exchange.sequence_parallel:
            group = get_tp_group()
            x = torch.nn.functional.pad(x, (0, 0, 0, -len(x) % group.world_size))
            x = x.chunk(group.world_size)[group.rank_in_group]
            real = max(real - group.rank_in_group * len(x), 0)  # the result for a padding row may hold anything
        x = x.clone()  # the stock layer may free its input
        block_runs_gate = self.layer.own_gate is None and not self.moves_gate
        with swapped(vars(self), "state", State(Choices(way))):
            return self.layer(x, self.gate(x) if block_runs_gate else x)[:real]

    def launches(self, way: str, batch: int, seed: int = 0) -> list[tuple[Callable[..., Any], list[Tensor]]]:
        bound = self.bound[way]
        return [
            (getattr(bound, op), bound.inputs(op, self.example(tokens, seed)))
            for op in self.ops
            for tokens in bound.tokens_seen(op, batch, self.exchange)
        ]
