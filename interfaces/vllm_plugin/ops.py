"""Our ops, bound to the weights and options of one vLLM MoE layer.

Each call reads the layer's own tensors, or a widened copy that follows them, so a weight update takes effect.
"""

import functools
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import pypto_moe
from pypto_moe.interfaces.serving.widened_copy import LINEARS, WidenedCopy
from pypto_moe.interfaces.vllm_plugin import routes
from pypto_moe.interfaces.vllm_plugin.exchange import Exchange
from pypto_moe.interfaces.vllm_plugin.gate import Gate
from pypto_moe.interfaces.vllm_plugin.layer import Layer, Steps
from pypto_moe.interfaces.vllm_plugin.model_code import ModelCode
from pypto_moe.interfaces.vllm_plugin.shared_expert import SharedExpert
from pypto_moe.interfaces.vllm_plugin.shared_tokens import SharedTokens
from pypto_moe.kernels.tiling.problem import EAGER_BUCKETS

SHARED_WEIGHTS = ("w13", "w13_scale", "w2", "w2_scale")


class BoundOps:
    model_code = ""  # the name of the model's own function, if that makes the launch

    def __init__(
        self, layer: Layer, gate: Gate, shared: SharedExpert | None, routes: bool, copy: WidenedCopy | None = None
    ) -> None:
        """`moe_fusion` takes in the shared expert if there is one, and the top-k if it `routes`.

        With a `copy`, our ops read that in place of the shared expert's weights.
        """
        self.layer, self.stock_gate, self.shared, self.routes = layer, gate, shared, routes
        self.copy = copy
        self.shared_tokens = layer.shared_tokens if shared else SharedTokens()

    def reads_copy(self, tokens: int) -> bool:
        return self.copy is not None

    def _shared_weights(self) -> list[Any]:
        if self.copy is None:
            return self.shared.weights() if self.shared else [None] * 4
        w13, w2 = self.copy.weights
        return [w13, None, w2, None]

    def _bias(self) -> Tensor | None:
        bias = self.layer.router.e_score_correction_bias
        return bias.float() if bias is not None and bias.dtype == torch.float16 else bias

    def moe_fusion(self, x: Tensor, topk_weights: Tensor | None = None) -> tuple[Any, ...]:
        """The weights and the ids if it routes, and else the logits. Then the shared expert's result."""
        weight = self.stock_gate.module.weight
        shared, keywords = self._shared_weights(), self.shared.keywords() if self.shared else {}
        if not self.routes:
            return pypto_moe.logits_and_shared(weight, x, *shared, **keywords)
        keywords |= self.layer.routing().keywords() | dict(zip(SHARED_WEIGHTS, shared, strict=True))
        return pypto_moe.moe_fusion(weight, x, e_score_bias=self._bias(), topk_weights=topk_weights, **keywords)

    def _fused_steps(self, x: Tensor, moves_rows: bool) -> Steps:
        tokens, route = self.shared_tokens.of(x), None
        if not self.routes:
            logits, shared = self.moe_fusion(tokens)
        else:
            top_k = self.layer.router.top_k
            logits = x.new_empty(len(tokens), len(self.stock_gate.module.weight), dtype=torch.float32)
            if not (moves_rows or self.shared_tokens.differ):  # nothing reads the logits' values
                weights, ids, shared = self.moe_fusion(x)
                return Steps(logits, shared, lambda logits: routes.padded(weights, ids, len(logits)))
            _, ids, shared = self.moe_fusion(tokens, logits[:, :top_k])
            slots = routes.new_slots(top_k, x.device)
            logits, route = routes.pack(slots, logits, ids), functools.partial(routes.unpack, slots)
        shared, logits = self.shared_tokens.back(x, shared, logits)
        return Steps(logits, shared, route)

    def _shared_step(self, x: Tensor) -> Tensor:
        return self.shared_tokens.back(x, self.ffn_shared_expert_quant(self.shared_tokens.of(x)), None)[0]

    def gate(self, x: Tensor) -> Tensor:
        return pypto_moe.gate(x, self.stock_gate.module.weight)

    def select_experts(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        keywords = self.layer.routing().keywords()
        # A release may give logits of another type than its gate's, and each type would be one more variant.
        return pypto_moe.select_experts(logits.float(), e_score_correction_bias=self._bias(), **keywords)

    def ffn_shared_expert_quant(self, x: Tensor) -> Tensor:
        assert self.shared is not None
        return pypto_moe.ffn_shared_expert_quant(x, *self._shared_weights(), **self.shared.keywords())

    def fused_experts(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        experts = self.layer.experts
        return pypto_moe.fused_experts(
            x,
            experts.w13_weight,
            experts.w2_weight,
            weights.float(),
            ids,
            w13_scale=getattr(experts, "w13_weight_scale", None),
            w2_scale=getattr(experts, "w2_weight_scale", None),
            expert_map=self.layer.expert_map(),
        )

    def steps(self, ops: tuple[str, ...], x: Tensor, moves_rows: bool) -> Steps:
        """Launch those of `ops` that come before the exchange, and hand over those that come after it."""
        if "moe_fusion" in ops:
            steps = self._fused_steps(x, moves_rows)
        else:
            steps = Steps(
                self.gate(x) if "gate" in ops else None,
                self._shared_step(x) if "ffn_shared_expert_quant" in ops else None,
                self.select_experts if "select_experts" in ops else None,
            )
        return steps._replace(experts=self.fused_experts) if "fused_experts" in ops else steps

    def tokens_seen(self, op: str, batch: int, exchange: Exchange) -> set[int]:
        """The token counts that `op` may be called with in a batch of this size."""
        counts = exchange.tokens_seen(op, batch)
        runs_shared = op in ("moe_fusion", "ffn_shared_expert_quant")
        return {self.shared_tokens.count(batch, own) for own in counts} if runs_shared else counts

    def inputs(self, op: str, x: Tensor) -> list[Tensor]:
        """Tensors like those that serving gives `op`. Their values follow from the hidden states."""
        if op not in ("select_experts", "fused_experts"):
            return [x]
        logits = x.float() @ self.stock_gate.module.weight.float().T
        if op == "select_experts":
            return [logits]
        weights, ids = logits.softmax(1).topk(self.layer.config.experts_per_token)
        return [x, weights, ids.int()]


class ModelCodeOps(BoundOps):
    """The model's own function makes the launch of `moe_fusion`."""

    def __init__(
        self, code: ModelCode, layer: Layer, gate: Gate, shared: SharedExpert | None, copy: WidenedCopy | None
    ) -> None:
        super().__init__(layer, gate, shared, routes=True, copy=copy)
        self.code, self.model_code = code, code.name

    def reads_copy(self, tokens: int) -> bool:
        """Long batches are faster in int8. Eager and captured ranges both end here, so this costs no variant."""
        return self.copy is not None and tokens <= EAGER_BUCKETS[0]

    def moe_fusion(self, x: Tensor, topk_weights: Tensor | None = None) -> tuple[Any, ...]:
        shared = self.layer.shared
        if self.shared and self.copy and self.reads_copy(len(x)):
            linears = (SimpleNamespace(weight=weight) for weight in self.copy.weights)
            shared = SimpleNamespace(**dict(zip(LINEARS, linears, strict=True)), expert_gate=self.shared.gate)
        return self.code.launch(
            self.code.block,
            x,
            shared,
            routed_scaling_factor=self.layer.routing().factor,
            topk_weights=topk_weights,
            mx_round_up=bool(self.shared and self.shared.mx_round_up),
        )
