"""A transformers MoE block as a source of weights."""

import torch
from torch import Tensor

from pypto_moe.interfaces.layer.config import family_of, moe_config
from pypto_moe.interfaces.layer.named_tensors import NamedTensors

# A block copies these fields from its config when it is built, and then obeys the copies.
COPIES = {
    "top_k": "num_experts_per_tok",
    "norm_topk_prob": "norm_topk_prob",
    "routed_scaling_factor": "routed_scaling_factor",
    "n_group": "n_group",
    "num_group": "n_group",
    "topk_group": "topk_group",
}


class TransformersBlock(NamedTensors):
    def __init__(self, block: torch.nn.Module) -> None:
        where = type(block).__name__
        is_moe = isinstance(block, torch.nn.Module) and hasattr(block, "gate") and hasattr(block, "experts")
        config = next((m.config for m in block.modules() if hasattr(m, "config")), None) if is_moe else None
        if config is None:
            raise TypeError(f"block must be the MoE block of a Glm4Moe, DeepseekV3 or Qwen3Moe model, got {where}")
        copies = {
            field: getattr(owner, name)
            for owner in (block, block.gate)
            for name, field in COPIES.items()
            if hasattr(owner, name)
        }
        self.tensors = block.state_dict()
        if any(tensor.is_meta for tensor in self.tensors.values()):
            raise ValueError("block must hold its weights, got tensors on the meta device")
        fields = config.to_dict() | copies  # type: ignore[operator, union-attr]
        super().__init__(moe_config(fields), family_of(fields).names, self.tensors, where)
        self.check_names()

    def shape(self, name: str) -> list[int]:
        return list(self.tensors[name].shape)

    def read(self, name: str, index: tuple[slice, ...]) -> Tensor:
        return self.tensors[name][index]
