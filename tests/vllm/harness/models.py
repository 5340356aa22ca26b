"""vLLM's own models, less the attention, which needs an NPU."""

import contextlib
import inspect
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
# What a host model reads from its blocks, for expert balancing.
HOST_COUNTS = (
    "n_shared_experts",
    "n_routed_experts",
    "n_logical_experts",
    "n_physical_experts",
    "n_local_physical_experts",
    "n_redundant_experts",
)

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
            offered = {"vllm_config": config, "parallel_config": config.parallel_config} | arguments
            taken = offered.keys() & inspect.signature(guest).parameters.keys() - set(of_the_host)
            with mock.patch.object(hf_config, "hidden_act", getattr(hf_config, "guest_act", "silu")):
                super().__init__(**{name: offered[name] for name in taken})
            if projection := getattr(
                self, "routed_expert_up_proj", None
            ):  # the host takes that for half a gate_up_proj
                self._modules = {"lift": projection, **self._modules}
            for name in HOST_COUNTS:
                vars(self).setdefault(name, 0)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch(f"{PACKAGE}.{module}.{attention}", torch.nn.Identity))
        if hasattr(hf_config, "guest_block"):
            stack.enter_context(mock.patch(f"{PACKAGE}.{module}.{block}", Block))
        yield
