"""The private names of vllm-ascend 0.30. Its layer is `AscendMoERunner`, which holds a router and the experts."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm_ascend import ascend_forward_context
from vllm_ascend.ascend_config import get_ascend_config
from vllm_ascend.ascend_forward_context import MoECommType
from vllm_ascend.device.device_config import is_310p
from vllm_ascend.ops.fused_moe.fused_moe import AscendMoERunner
from vllm_ascend.ops.fused_moe.moe_comm_method import get_moe_comm_method
from vllm_ascend.ops.fused_moe.router.fused_topk_router import AscendFusedTopKRouter
from vllm_ascend.ops.fused_moe.shared_experts import SharedExpertParallelMode as Mode

from pypto_moe.interfaces.vllm_plugin.layer import Reasons, Steps
from pypto_moe.interfaces.vllm_plugin.releases.common import AscendLayer, Swap, experts_swap, server_obstacles
from pypto_moe.interfaces.vllm_plugin.shared_tokens import Gathered, Split
from pypto_moe.kernels.specs import Routing

MODULE = AscendMoERunner
SHARED_TOKENS = {Mode.SEQUENCE_PARALLEL_ONLY: Gathered, Mode.SHARED_EXPERT_DATA_PARALLEL_ONLY: Split}


def obstacles() -> Reasons:
    is_super_kernel = get_ascend_config().ascend_compilation_config.enable_super_kernel
    return server_obstacles(is_310p()) | {"enable_super_kernel is on": is_super_kernel}


@contextlib.contextmanager
def runner_v2_context(config: Any, tokens: int, tokens_across_dp: Tensor) -> Iterator[None]:
    with set_current_vllm_config(config), set_forward_context(None, config, tokens, tokens_across_dp):
        yield


@contextlib.contextmanager
def forward_context(config: Any, tokens: int, tokens_across_dp: Tensor) -> Iterator[None]:
    """This release has two model runners, and each tells a layer about its batch in its own way."""
    if config.use_v2_model_runner:
        context = runner_v2_context(config, tokens, tokens_across_dp)
    else:
        context = ascend_forward_context.set_ascend_forward_context(
            None, config, tokens, tokens_across_dp, max_tokens_across_pcp=tokens
        )
    with set_current_vllm_config(config), context:
        yield


class StockLayer(AscendLayer):
    TOP_K = "_compute_routing"  # the router's method that we replace

    def __init__(self, module: Any) -> None:
        self.module, self.config, self.own_gate, self.router = module, module.moe_config, module.gate, module.router
        self.experts, self.executor = module.routed_experts, module.ascend_shared_experts
        self.shared = self.executor and self.executor.layer
        self.sequence_parallel = self.config.is_sequence_parallel
        self.projection = module.routed_input_transform
        self.hidden = self.config.hidden_dim if self.projection is None else self.projection.input_size
        if self.executor and (tokens := SHARED_TOKENS.get(self.executor.parallel_mode())):
            self.shared_tokens = tokens(self.executor)

    def obstacles(self) -> Reasons:
        return {
            "the experts' projection overlaps the exchange for the shared expert": (
                self.module._can_overlap_sp_shared_with(self.projection)
            )
        }

    def routing_obstacles(self) -> Reasons:
        router = self.router
        if (
            type(router) is not AscendFusedTopKRouter
            or not router.is_fused_supported(torch.empty(0, self.config.hidden_dim))
            or self.has_custom_scoring()
        ):
            return {"the routing is custom": True}
        return {"it routes by token id": router.tid2eid is not None or router.bias_vl is not None}

    def shared_obstacles(self) -> Reasons:
        return self.dropped_gate()

    def shared_advantages(self) -> Reasons:
        return {"it overlaps the routed experts on a second stream": self.executor.multistream_overlap}

    def expert_obstacles(self) -> Reasons:
        is_balanced = self.router.eplb_state is not None or getattr(self.experts, "log2phy", None) is not None
        return self.expert_obstacles_with(self.config, is_balanced) | {
            "context parallelism quantises the tokens that it gathers": self.config.pcp_size > 1,
            "the experts work on a projection of the hidden states": self.projection is not None,
        }

    def batch_is_share(self) -> bool:
        return self.sequence_parallel

    def routing(self) -> Routing:
        return self.routing_with(self.router.routed_scaling_factor)  # 1 while the runner scales the output instead

    def expert_map(self) -> Tensor | None:
        return self.experts.ascend_expert_map

    def load_counters(self) -> list[Tensor]:
        counter = getattr(self.router.eplb_state, "expert_load_view", None)
        return self.runner_v1_counters() if counter is None else [counter]

    def install(self, choose_steps: Callable[[Tensor], Steps]) -> None:
        stock = self.module._forward_impl

        def forward_impl(x: Tensor, logits: Tensor, whole: Any, *args: Any, **kwargs: Any) -> Any:
            steps = choose_steps(x if self.projection is None else whole)
            with self.without(steps):
                return stock(x, logits if steps.logits is None else steps.logits, whole, *args, **kwargs)

        self.module._forward_impl = forward_impl

    def swaps(self, steps: Steps) -> Iterator[Swap]:
        logits, shared, route, experts = steps
        if logits is not None:
            yield vars(self.module), "gate", None
        if shared is not None:

            def forward(*args: Any, routed_output: Tensor | None = None, **kwargs: Any) -> Tensor:
                """A gated shared expert may be handed the routed result, to add it."""
                return shared if routed_output is None else shared + routed_output[: len(shared)]

            yield vars(self.executor), "forward", forward
            yield vars(self.executor), "multistream_overlap", False
        if route:
            yield (
                vars(self.router),
                self.TOP_K,
                lambda x, router_logits, *args, **kwargs: route(router_logits),
            )
        if experts:
            yield experts_swap(get_moe_comm_method(MoECommType.ALLGATHER, self.config), experts)

    def __call__(self, x: Tensor, logits: Tensor) -> Tensor:
        table = getattr(self.router, "tid2eid", None)
        input_ids = torch.arange(len(x), dtype=torch.int32, device=x.device)
        return self.module(x, logits, input_ids=input_ids if table is None else input_ids % len(table))
