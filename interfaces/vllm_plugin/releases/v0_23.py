"""The private names of vllm-ascend 0.23.0. Its layer is `AscendFusedMoE`, whose quantisation method runs the top-k."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.forward_context import get_forward_context
from vllm_ascend.ascend_config import get_ascend_config
from vllm_ascend.ascend_forward_context import _EXTRA_CTX, set_ascend_forward_context
from vllm_ascend.ops.fused_moe import experts_selector
from vllm_ascend.ops.fused_moe.fused_moe import AscendFusedMoE
from vllm_ascend.utils import enable_sp, enable_sp_by_pass, is_310p, shared_expert_dp_enabled

from pypto_moe.interfaces.vllm_plugin.layer import Reasons, Steps
from pypto_moe.interfaces.vllm_plugin.releases.common import (
    AscendLayer,
    Swap,
    batch_all_gathers,
    experts_swap,
    server_obstacles,
)
from pypto_moe.kernels.specs import Routing

MODULE = AscendFusedMoE


def obstacles() -> Reasons:
    ascend = get_ascend_config()
    return server_obstacles(is_310p()) | {
        "multistream_overlap_gate is on": ascend.multistream_overlap_gate,
        "weight prefetch is on": ascend.weight_prefetch_config.enabled,
    }


@contextlib.contextmanager
def forward_context(config: Any, tokens: int, tokens_across_dp: Tensor) -> Iterator[None]:
    input_ids = torch.arange(tokens, device=config.device_config.device) % config.model_config.get_vocab_size()
    with set_ascend_forward_context(
        None, config, tokens, tokens_across_dp, max_tokens_across_pcp=tokens, input_ids=input_ids
    ):
        yield


class StockLayer(AscendLayer):
    def __init__(self, module: Any) -> None:
        self.module = self.experts = self.router = module
        self.config, self.shared = module.moe_config, module._shared_experts
        self.hidden = self.config.hidden_dim
        self.own_gate = module.gate if module.is_internal_router else None
        self.sequence_parallel = bool(module.is_sequence_parallel or enable_sp() or enable_sp_by_pass())

    def obstacles(self) -> Reasons:
        return {
            "the experts work on a projection of the hidden states": self.module._routed_input_transform,
            "enable_return_routed_experts is on": self.module.vllm_config.model_config.enable_return_routed_experts,
        }

    def routing_obstacles(self) -> Reasons:
        layer = self.module
        is_one_op = experts_selector.check_npu_moe_gating_top_k(
            torch.empty(0, layer.hidden_size),
            layer.top_k,
            layer.renormalize,
            layer.topk_group,
            layer.num_expert_group,
            layer.scoring_func,
            layer.custom_routing_function,
        )
        return {
            "the routing is custom": not is_one_op or self.has_custom_scoring(),
            "it routes by token id": layer.tid2eid is not None,
        }

    def shared_obstacles(self) -> Reasons:
        return self.dropped_gate()

    def shared_advantages(self) -> Reasons:
        return {"it overlaps the routed experts on a second stream": self.module.multistream_overlap_shared_expert}

    def expert_obstacles(self) -> Reasons:
        return self.expert_obstacles_with(self.module, is_balanced=self.module.log2phy is not None)

    def batch_is_share(self) -> bool:
        return bool(_EXTRA_CTX.flash_comm_v1_enabled)

    def routing(self) -> Routing:
        # The stock op applies the factor here, and nothing after it does. `routed_scaling_factor` reads 1.
        return self.routing_with(self.module._original_routed_scaling_factor)

    def expert_map(self) -> Tensor | None:
        return self.module._expert_map

    def load_counters(self) -> list[Tensor]:
        return self.runner_v1_counters()

    def install(self, choose_steps: Callable[[Tensor], Steps]) -> None:
        stock = self.module.runner.forward_impl

        def forward_impl(layer: Any, x: Tensor, logits: Tensor, shared_input: Tensor | None) -> Any:
            steps = choose_steps(x)
            with self.without(steps):
                return stock(layer, x, logits if steps.logits is None else steps.logits, shared_input)

        self.module.runner.forward_impl = forward_impl

    def swaps(self, steps: Steps) -> Iterator[Swap]:
        logits, shared, route, experts = steps
        if logits is not None:
            yield vars(self.module), "use_overlapped", False  # hides the layer's own gate
        if shared is not None:
            yield vars(self.module), "_forward_shared_experts", lambda x, events: _completed(shared)
        if route:
            yield (
                vars(experts_selector),  # every quantisation method's top-k ends here
                "_select_experts_with_fusion_ops",
                lambda router_logits, **options: route(router_logits),
            )
        if experts and batch_all_gathers():
            yield experts_swap(_EXTRA_CTX.moe_comm_method, experts)

    def __call__(self, x: Tensor, logits: Tensor) -> Tensor:
        get_forward_context().all_moe_layers = None  # or, before torch 2.11, vLLM finds a layer by counting calls
        return self.module(x, logits)


def _completed(shared: Tensor) -> Tensor:
    """MC2 and all-to-all return complete routed sums, so no all-reduce follows that would complete the shared one."""
    if batch_all_gathers() or shared_expert_dp_enabled():
        return shared
    return tensor_model_parallel_all_reduce(shared)
