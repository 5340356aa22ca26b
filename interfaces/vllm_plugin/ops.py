"""Our ops, bound to the weights and options of one vLLM MoE layer.

Each call reads the layer's own tensors, so there is no second copy and a weight update takes effect.
"""

import torch
from torch import Tensor

import pypto_moe
from pypto_moe.interfaces.vllm_plugin.gate import Gate
from pypto_moe.interfaces.vllm_plugin.layer import Layer, Steps
from pypto_moe.interfaces.vllm_plugin.shared_expert import SharedExpert

SHARED_WEIGHTS = ("w13", "w13_scale", "w2", "w2_scale")


class BoundOps:
    def __init__(self, layer: Layer, gate: Gate, shared: SharedExpert | None, routes: bool) -> None:
        """`moe_fusion` takes in the shared expert if there is one, and the top-k if it `routes`."""
        self.layer, self.stock_gate, self.shared, self.routes = layer, gate, shared, routes

    def _bias(self) -> Tensor | None:
        bias = self.layer.router.e_score_correction_bias
        return bias.float() if bias is not None and bias.dtype == torch.float16 else bias

    def moe_fusion(self, x: Tensor) -> Steps:
        weight = self.stock_gate.module.weight
        shared, keywords = (self.shared.weights(), self.shared.keywords()) if self.shared else ([None] * 4, {})
        if not self.routes:
            return Steps(*pypto_moe.logits_and_shared(weight, x, *shared, **keywords))
        keywords |= self.layer.routing().keywords() | dict(zip(SHARED_WEIGHTS, shared, strict=True))
        weights, ids, result = pypto_moe.moe_fusion(weight, x, e_score_bias=self._bias(), **keywords)
        unread_logits = x.new_empty(len(x), len(weight), dtype=torch.float32)
        return Steps(unread_logits, result, lambda logits: (weights, ids))

    def gate(self, x: Tensor) -> Tensor:
        return pypto_moe.gate(x, self.stock_gate.module.weight)

    def select_experts(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return pypto_moe.select_experts(logits, e_score_correction_bias=self._bias(), **self.layer.routing().keywords())

    def ffn_shared_expert_quant(self, x: Tensor) -> Tensor:
        assert self.shared is not None
        return pypto_moe.ffn_shared_expert_quant(x, *self.shared.weights(), **self.shared.keywords())

    def fused_experts(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        experts = self.layer.experts
        return pypto_moe.fused_experts(
            x,
            experts.w13_weight,
            experts.w2_weight,
            weights.float(),
            ids,
            w13_scale=experts.w13_weight_scale,
            w2_scale=experts.w2_weight_scale,
            expert_map=self.layer.expert_map,
        )

    def steps(self, ops: tuple[str, ...], x: Tensor) -> Steps:
        """Launch those of `ops` that come before the exchange, and hand over those that come after it."""
        if "moe_fusion" in ops:
            steps = self.moe_fusion(x)
        else:
            steps = Steps(
                self.gate(x) if "gate" in ops else None,
                self.ffn_shared_expert_quant(x) if "ffn_shared_expert_quant" in ops else None,
                self.select_experts if "select_experts" in ops else None,
            )
        return steps._replace(experts=self.fused_experts) if "fused_experts" in ops else steps

    def rehearse(self, ops: tuple[str, ...], op: str, x: Tensor) -> None:
        """Call one of `ops` as serving would for these hidden states, but with no exchange between ranks."""
        if op == "select_experts":
            dtype = self.gate(x[:0]).dtype if "gate" in ops else self.stock_gate.logits_dtype
            self.select_experts(x.new_zeros(len(x), len(self.stock_gate.module.weight), dtype=dtype))
        elif op == "fused_experts":
            ids = torch.arange(self.layer.config.experts_per_token, dtype=torch.int32, device=x.device)
            self.fused_experts(x, x.new_zeros(len(x), len(ids)), ids.repeat(len(x), 1))
        else:
            getattr(self, op)(x)
