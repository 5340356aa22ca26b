"""vLLM's GLM-4.x, with the gate, the top-k and the shared expert of each MoE block in one call of `moe_fusion_pto`."""

from typing import Any

from torch import Tensor
from torch.nn import Module
from vllm.config import VllmConfig
from vllm.model_executor.models import glm4_moe

import pypto_moe


class Glm4MoeForCausalLM(glm4_moe.Glm4MoeForCausalLM):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        for block in self.moe_mlp_layers:
            pypto_moe.fuse_vllm_block(block, self.launch)

    def launch(self, block: Module, hidden_states: Tensor, shared_expert: Any, **keywords: Any) -> tuple[Tensor, ...]:
        """Returns the top-k weights, the top-k ids and the shared expert's result."""
        return pypto_moe.moe_fusion_pto(
            block.gate,
            hidden_states,
            shared_expert,
            top_k=self.config.num_experts_per_tok,
            renormalize=self.config.norm_topk_prob,
            topk_group=self.config.topk_group,
            num_expert_group=self.config.n_group,
            e_score_correction_bias=block.gate.e_score_correction_bias,
            **keywords,
        )
