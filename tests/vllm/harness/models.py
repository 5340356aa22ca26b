"""vLLM's own models, less the attention, which needs an NPU."""

import contextlib
import pkgutil
from unittest import mock

import torch
from vllm.model_executor.models import ModelRegistry

PACKAGE = "vllm.model_executor.models"
# Each architecture's module, and its attention and MoE block in there.
ARCHITECTURES = {
    "DeepseekV3ForCausalLM": ("deepseek_v2", "DeepseekV2MLAAttention", "DeepseekV2MoE"),
    "Glm4MoeForCausalLM": ("glm4_moe", "Glm4MoeAttention", "Glm4MoE"),
    "MiniMaxM2ForCausalLM": ("minimax_m2", "MiniMaxM2Attention", "MiniMaxM2MoE"),
    "Qwen3MoeForCausalLM": ("qwen3_moe", "Qwen3MoeAttention", "Qwen3MoeSparseMoeBlock"),
}

for architecture, (module, *_) in ARCHITECTURES.items():  # or vLLM starts a process to look at each class
    ModelRegistry.register_model(architecture, pkgutil.resolve_name(f"{PACKAGE}.{module}:{architecture}"))


@contextlib.contextmanager
def without_attention(config):
    """A model that needs an NPU for more than its attention lends its block, as `guest_block`, to one that does not."""
    hf_config = config.model_config.hf_config
    module, attention, block = ARCHITECTURES[hf_config.architectures[0]]
    guest = pkgutil.resolve_name(getattr(hf_config, "guest_block", f"{PACKAGE}.{module}:{block}"))

    class Block(guest):
        def __init__(self, **arguments):
            of_the_host = "routed_scale_mode", "apply_routed_scale_to_output", "is_fused_checkpoint_transposed"
            super().__init__(**{name: value for name, value in arguments.items() if name not in of_the_host})

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch(f"{PACKAGE}.{module}.{attention}", torch.nn.Identity))
        if hasattr(hf_config, "guest_block"):
            stack.enter_context(mock.patch(f"{PACKAGE}.{module}.{block}", Block))
        yield
