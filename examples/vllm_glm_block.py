"""A GLM-4.x MoE block for vLLM-Ascend, whose gate, top-k and shared expert are one call of `moe_fusion_pto`.

It has the weights of vLLM's own `Glm4MoE`, under the same names, and takes its place in your copy of the model.
It suits tensor parallelism, with or without expert parallelism.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_tp_group, tensor_model_parallel_all_reduce
from vllm.model_executor.layers import fused_moe
from vllm.model_executor.models.glm4_moe import Glm4MoeMLP

import pypto_moe

# vLLM renamed it between 0.23 and 0.35.
RoutedExperts = getattr(fused_moe, "FusedMoEFactory", None) or fused_moe.FusedMoE


def unpack_routes(gating_output: Tensor, topk: int, **_: Any) -> tuple[Tensor, Tensor]:
    """vLLM's hook for a custom top-k. It gets the rows that `forward` has passed in place of the logits."""
    return gating_output[:, :topk].contiguous(), gating_output[:, topk : 2 * topk].int()


class Glm4MoeBlock(torch.nn.Module):
    def __init__(self, config: Any, quant_config: Any = None, prefix: str = "", enable_eplb: bool = False) -> None:
        super().__init__()
        self.config, experts = config, config.n_routed_experts
        self.n_logical_experts = self.n_physical_experts = self.n_local_physical_experts = (
            experts  # the model reads these
        )
        self.n_routed_experts, self.n_shared_experts, self.n_redundant_experts = experts, config.n_shared_experts, 0
        self.gate = torch.nn.Linear(config.hidden_size, experts, bias=False, dtype=torch.float32)
        self.gate.e_score_correction_bias = torch.nn.Parameter(torch.empty(experts, dtype=torch.float32))
        self.shared_experts = Glm4MoeMLP(
            config.hidden_size,
            config.moe_intermediate_size * config.n_shared_experts,
            config.hidden_act,
            quant_config,
            reduce_results=False,
            prefix=f"{prefix}.shared_experts",
        )
        if getattr(self.shared_experts.down_proj.custom_op, "comm_group", get_tp_group()) is not get_tp_group():
            raise ValueError("Glm4MoeBlock does not support shared_expert_tensor_parallel_size")
        self.experts = RoutedExperts(
            num_experts=experts,
            top_k=config.num_experts_per_tok,
            hidden_size=config.hidden_size,
            intermediate_size=config.moe_intermediate_size,
            renormalize=False,
            quant_config=quant_config,
            prefix=f"{prefix}.experts",
            custom_routing_function=unpack_routes,
        )

    def forward(self, hidden_states: Tensor) -> Tensor:
        config = self.config
        weights, ids, shared = pypto_moe.moe_fusion_pto(
            self.gate,
            hidden_states,
            self.shared_experts,
            config.num_experts_per_tok,
            config.norm_topk_prob,
            config.topk_group,
            config.n_group,
            self.gate.e_score_correction_bias,
            routed_scaling_factor=config.routed_scaling_factor,
        )
        # vLLM pads and splits the logits along with the tokens, so the routes travel in a tensor of their shape.
        routes = torch.cat([weights, ids.float()], dim=1)
        routes = torch.nn.functional.pad(routes, (0, config.n_routed_experts - routes.shape[1]))
        if self.shared_experts.down_proj.tp_size > 1:  # with enable_shared_expert_dp, each rank has the whole result
            shared = tensor_model_parallel_all_reduce(shared)
        return self.experts(hidden_states, routes) + shared
