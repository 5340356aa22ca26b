"""Our ops, bound to the weights and options of one vLLM MoE block.

Each call reads the block's own tensors, so there is no second copy and a weight update takes effect.
"""

from typing import Any

import torch
from torch import Tensor

import pypto_moe
from pypto_moe.interfaces.ops.moe_fusion import layer_weights


class BoundOps:
    def __init__(self, block: Any) -> None:
        self.block, self.layer = block, block.experts

    def _routing(self) -> dict[str, Any]:
        layer, bias = self.layer, self.layer.e_score_correction_bias
        return {
            "top_k": layer.top_k,
            "renormalize": layer.renormalize,
            "topk_group": layer.topk_group,
            "num_expert_group": layer.num_expert_group,
            "e_score_correction_bias": bias.float() if bias is not None and bias.dtype == torch.float16 else bias,
            "scoring_func": layer.scoring_func,
            "group_score": "top2_sum",  # as the stock op, with or without a bias
            # The stock op applies it here too, and nothing after it does. `routed_scaling_factor` reads 1.
            "routed_scaling_factor": layer._original_routed_scaling_factor,
        }

    def moe_fusion(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return pypto_moe.moe_fusion_pto(self.block.gate, x, self.layer._shared_experts, **self._routing())

    def gate(self, x: Tensor) -> Tensor:
        return pypto_moe.gate(x, self.block.gate.weight)

    def select_experts(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return pypto_moe.select_experts(logits, **self._routing())

    def ffn_shared_expert_quant(self, x: Tensor) -> Tensor:
        return pypto_moe.ffn_shared_expert_quant(x, *layer_weights(self.block.gate, self.layer._shared_experts)[1])

    def fused_experts(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        layer = self.layer
        return pypto_moe.fused_experts(
            x,
            layer.w13_weight,
            layer.w2_weight,
            weights.float(),
            ids,
            w13_scale=layer.w13_weight_scale,
            w2_scale=layer.w2_weight_scale,
            expert_map=layer._expert_map,
        )

    def example(self) -> Tensor:
        """The hidden state of one token."""
        return self.layer.w2_weight.new_zeros(1, self.layer.hidden_size, dtype=self.layer.params_dtype)

    def rehearse(self, op: str, x: Tensor, logits_dtype: torch.dtype = torch.float32) -> None:
        """Call `op` as serving would for these hidden states, but with no exchange between ranks."""
        if op == "select_experts":
            self.select_experts(x.new_zeros(len(x), self.layer.logical_num_experts, dtype=logits_dtype))
        elif op == "fused_experts":
            ids = torch.arange(self.layer.top_k, dtype=torch.int32, device=x.device).repeat(len(x), 1)
            self.fused_experts(x, torch.zeros_like(ids), ids)
        else:
            getattr(self, op)(x)
