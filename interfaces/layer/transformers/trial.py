"""Runs a transformers block's own code beside the reference, to prove a reading of it.

The block's weights would make a poor trial: they may be zeros, too small to reach a limit, rounded to 16 bits at every
step, and many gigabytes. So the code runs on a twin of the block, with random fp32 weights and very narrow experts.
"""

import copy
import dataclasses
import functools
import math
from typing import Any

import torch
from torch import Tensor

from pypto_moe.interfaces import reference
from pypto_moe.interfaces.layer.source import PROJECTIONS
from pypto_moe.interfaces.layer.transformers.block_tensors import BlockTensors
from pypto_moe.interfaces.model.activation import tidy
from pypto_moe.interfaces.model.comparison import ranking, row_error
from pypto_moe.interfaces.model.config import MoEConfig

BATCH, LENGTH = 2, 48
WIDTH = 4  # the twin's intermediate size
LOGIT_SIZES = (0.5, 16)  # the least and the most of a token's standard deviation
ACTIVATION_SIZES = (0.1, 300)
TOLERANCE = 2e-3


class Trial:
    def __init__(self, block: torch.nn.Module, tensors: BlockTensors) -> None:
        self._generator, self._device = torch.Generator().manual_seed(0), tensors.gates().weight.device
        # The gates read only the first half of a token. The second half can then be large enough to reach any
        # limit in the experts, without pushing the scores into ties.
        self._is_seen = torch.arange(tensors.hidden, device=self._device) < (tensors.hidden + 1) // 2
        self.twin = self._twin(block, tensors)
        self.tensors = BlockTensors(self.twin)
        self.gates = self.tensors.gates()
        sizes = torch.where(self._is_seen, self._sizes(*LOGIT_SIZES), self._sizes(*ACTIVATION_SIZES))
        self.x = self._normal(BATCH * LENGTH, tensors.hidden) * sizes
        self.logits = reference.gate(self.x, self.gates.weight)
        self.input_ids = None if self.gates.tid2eid is None else self._integers(len(self.gates.tid2eid), len(self.x))

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu").to(self._device)

    def _integers(self, end: int, *shape: int) -> Tensor:
        return torch.randint(end, shape, generator=self._generator, device="cpu").to(self._device)

    def _sizes(self, least: float, most: float) -> Tensor:
        return least * (most / least) ** (self._integers(100, BATCH * LENGTH, 1) / 99).float()

    def _twin(self, block: torch.nn.Module, tensors: BlockTensors) -> torch.nn.Module:
        own, (router, bias, table, shared_gate) = block.state_dict(keep_vars=True), tensors.gate_names
        gain = (2 / tensors.hidden) ** 0.5
        drawn = {
            name: self._normal(*tensors.narrowed_shape(name, WIDTH)).mul_(1 if "down_proj" in name else gain)
            for name in tensors.in_experts
            if own[name].numel()
        }
        for name in filter(None, (router, shared_gate)):
            drawn[name] = self._normal(*own[name].shape) * self._is_seen * gain
        if bias:  # as low as the real one, since some routers give an excluded group's experts a score of 0
            lowest = own[bias].detach().min().nan_to_num().clamp(-2, 0)
            drawn[bias] = lowest + 0.1 * self._normal(*own[bias].shape)
        if table:
            drawn[table] = self._integers(tensors.experts, *own[table].shape)
        # deepcopy takes what it finds in its memo: our tensors for the block's, and each hook as it is.
        memo: dict[int, Any] = {id(own[name]): tensor for name, tensor in drawn.items()}
        for module in block.modules():
            memo |= {id(hook): hook for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values())}
        for name in tensors.in_int8:  # a plain layer computes what a quantised one stands for
            plain = torch.nn.Linear(1, 1, bias=False, device="meta")
            plain.weight = torch.nn.Parameter(drawn[name], requires_grad=False)
            memo[id(block.get_submodule(name.removesuffix(".weight")))] = plain
        twin: Any = copy.deepcopy(block, memo).eval()
        if hasattr(twin.experts, "config"):
            twin.experts.config._experts_implementation = "eager"
        return twin

    def run(self) -> tuple[Any, Any]:
        """What the block returns for [BATCH, LENGTH, H], and what its router does."""
        routed: list[Any] = []
        self.twin.get_submodule(self.tensors.router).register_forward_hook(lambda _, __, out: routed.append(out))
        keywords = {} if self.input_ids is None else {"input_ids": self.input_ids.view(BATCH, LENGTH)}
        with torch.autocast(self._device.type, enabled=False):
            return self.twin(self.x.view(BATCH, LENGTH, -1).clone(), **keywords), routed[0] if routed else None

    def is_logits(self, value: Any) -> bool:
        if not isinstance(value, Tensor) or value.numel() != self.logits.numel():
            return False
        return torch.allclose(value.float().reshape(self.logits.shape), self.logits, rtol=TOLERANCE, atol=TOLERANCE)

    def alters_logits(self, from_router: Any) -> bool:
        """Whether the router's first result, which a model records, is for each expert neither logit nor softmax."""
        first = from_router[0] if isinstance(from_router, tuple) else from_router
        if not (isinstance(first, Tensor) and first.is_floating_point() and first.shape == self.logits.shape):
            return False
        return not (self.is_logits(first) or torch.allclose(first, self.logits.softmax(1), atol=TOLERANCE))

    def _stacks(self, experts: range | list[None]) -> tuple[Tensor, Tensor]:
        gate, up, down = (torch.stack([self.tensors.matrix(e, name).T for e in experts]) for name in PROJECTIONS)
        return torch.cat([gate, up], dim=2), down

    @functools.cached_property
    def _routed_stacks(self) -> tuple[Tensor, Tensor]:
        return self._stacks(range(self.tensors.experts))

    def _shared(self, config: MoEConfig) -> Tensor:
        if not config.shared_experts:
            return torch.zeros_like(self.x)
        gate, ids = self.gates.shared_weight, torch.zeros_like(self.x[:, :1], dtype=torch.int32)
        weights = ids + 1.0 if gate is None else reference.gate(self.x, gate).sigmoid()
        return reference.fused_experts(
            self.x, *self._stacks([None]), weights, ids, **config.shared_activation.keywords()
        )

    def _clear_tokens(self, config: MoEConfig) -> Tensor:
        if config.hash_vocabulary:
            return torch.ones_like(self.x[:, 0], dtype=torch.bool)
        return ranking(self.logits, self.gates.bias, config.routing)[1]

    def fit(self, config: MoEConfig, out: Tensor) -> tuple[float, MoEConfig]:
        """How far the reading is from the block's `out` in the worst token, with the routing factor that suits best."""
        routes = reference.select_experts(
            self.logits,
            e_score_correction_bias=self.gates.bias,
            tid2eid=self.gates.tid2eid,
            input_ids=self.input_ids,
            **config.routing.keywords(),
        )
        routed = reference.fused_experts(self.x, *self._routed_stacks, *routes, **config.activation.keywords())
        out, clear = out.reshape(self.x.shape), self._clear_tokens(config)
        if clear.sum() < len(clear) // 4:
            return math.inf, config
        routed, shared, out, least_size = (
            routed[clear],
            self._shared(config)[clear],
            out[clear],
            0.01 * config.hidden**0.5,
        )
        size = out.norm(dim=1, keepdim=True).clamp(min=least_size)
        ours, theirs = routed / size, (out - shared) / size
        factor = tidy((ours * theirs).sum() / ours.square().sum())
        fitted = dataclasses.replace(config, routing=dataclasses.replace(config.routing, factor=factor))
        return row_error(factor * routed + shared, out, least_size), fitted
