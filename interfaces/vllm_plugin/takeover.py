"""Puts our ops into one loaded MoE block.

The exchange of tokens between ranks, the sum of the shared and routed results and its all-reduce stay vLLM-Ascend's.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm_ascend.ascend_forward_context import _EXTRA_CTX, MoECommType
from vllm_ascend.ops.fused_moe import experts_selector
from vllm_ascend.ops.fused_moe.moe_comm_method import FusedExpertsResult
from vllm_ascend.ops.fused_moe.moe_runtime_args import build_fused_experts_input
from vllm_ascend.utils import shared_expert_dp_enabled

from pypto_moe.interfaces.vllm_plugin.ops import BoundOps

ROUTING_OPTIONS = (
    "top_k",
    "use_grouped_topk",
    "renormalize",
    "topk_group",
    "num_expert_group",
    "scoring_func",
    "routed_scaling_factor",
    "e_score_correction_bias",
    "num_experts",
)


class Chosen(NamedTuple):
    """`moe_fusion`'s routing. It travels in place of the logits, which the layouts that allow it leave untouched."""

    weights: Tensor
    ids: Tensor


def _all_gathers() -> bool:
    return bool(_EXTRA_CTX.moe_comm_type == MoECommType.ALLGATHER)


class Takeover:
    def __init__(self, block: Any, ops: tuple[str, ...]) -> None:
        layer = block.experts
        self.block, self.ops, self.ours = block, ops, BoundOps(block)
        self.moves_gate = "moe_fusion" in ops or "gate" in ops
        if self.moves_gate:
            # From here the gate runs inside vLLM's MoE operator, which torch.compile does not look into.
            block.forward = lambda hidden_states: layer(hidden_states, hidden_states)
        self.stock_forward, layer.runner.forward_impl = layer.runner.forward_impl, self.forward
        layer.quant_method.apply = self.routed_experts

    def forward(self, layer: Any, x: Tensor, logits: Tensor, shared_input: Tensor | None) -> Any:
        """Everything inside vLLM's MoE operator: the routed result, after the shared one if there is one."""
        if "moe_fusion" in self.ops and _all_gathers():
            weights, ids, shared = self.ours.moe_fusion(x)
            return shared, layer.forward_impl(x, Chosen(weights, ids))
        if self.moves_gate:
            logits = self.gate(x)
        if "ffn_shared_expert_quant" not in self.ops:
            return self.stock_forward(layer, x, logits, shared_input)
        shared = self.ours.ffn_shared_expert_quant(x)
        if not _all_gathers() and not shared_expert_dp_enabled():
            # These exchanges return complete routed sums, so no all-reduce follows that would complete ours.
            shared = tensor_model_parallel_all_reduce(shared)
        return shared, layer.forward_impl(x, logits)

    def gate(self, x: Tensor) -> Tensor:
        if "gate" in self.ops:
            return self.ours.gate(x)
        stock = self.block.gate
        return stock(x.float()) if isinstance(stock, torch.nn.Linear) else stock(x)[0]

    def route(self, x: Tensor, logits: Tensor | Chosen, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
        if isinstance(logits, Chosen):
            return logits
        if "select_experts" in self.ops:
            return self.ours.select_experts(logits)
        return experts_selector.select_experts(x, logits, **{name: options[name] for name in ROUTING_OPTIONS})

    def routed_experts(self, layer: Any, x: Tensor, router_logits: Tensor | Chosen, **options: Any) -> Any:
        """Top-k and the routed experts, for the tokens that the exchange has brought to this rank."""
        weights, ids = self.route(x, router_logits, options)
        if options["enable_force_load_balance"]:  # a profile run's equal tokens would all go to one rank
            ids = torch.rand(len(ids), layer.logical_num_experts, device=ids.device).topk(layer.top_k).indices.int()
        if "fused_experts" in self.ops and _all_gathers():
            return FusedExpertsResult(routed_out=self.ours.fused_experts(x, weights, ids))
        inputs = build_fused_experts_input(
            hidden_states=x,
            topk_weights=weights.to(layer.params_dtype),
            topk_ids=ids,
            w1=[layer.w13_weight],
            w1_scale=[layer.w13_weight_scale_fp32],
            w2=[layer.w2_weight],
            w2_scale=[layer.w2_weight_scale],
            quant_type=layer.quant_type,
            dynamic_eplb=False,
            **{name: options[name] for name in ("expert_map", "mc2_mask", "pertoken_scale", "activation")},
        )
        return _EXTRA_CTX.moe_comm_method.fused_experts(fused_experts_input=inputs)
