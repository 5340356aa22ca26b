"""The private names that every supported release of vllm-ascend has."""

import abc
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from vllm.distributed import get_dp_group
from vllm.forward_context import get_forward_context
from vllm_ascend.ascend_config import get_ascend_config
from vllm_ascend.ascend_forward_context import _EXTRA_CTX, MoECommType, select_moe_comm_method
from vllm_ascend.ops.fused_moe.moe_comm_method import FusedExpertsResult
from vllm_ascend.quantization.quant_type import QuantType

from pypto_moe.interfaces.runtime import npu
from pypto_moe.interfaces.vllm_plugin.layer import Layer, Reasons, Steps, swapped
from pypto_moe.kernels.specs import SCORING_FUNCTIONS, Routing

Swap = tuple[dict[str, Any], str, Any]  # the arguments of `swapped`


def all_gathers(config: Any, tokens: int) -> bool:
    """Whether a batch of this size travels by all-gather, rather than by MC2 or all-to-all."""
    return bool(select_moe_comm_method(tokens, config) == MoECommType.ALLGATHER)


def batch_all_gathers() -> bool:
    return bool(_EXTRA_CTX.moe_comm_type == MoECommType.ALLGATHER)


def batch_tokens() -> int:
    """The size of the present batch, on which all ranks that gather each other's tokens agree.

    The stock layer pads a batch to the largest among the data-parallel ranks and gathers those. It then pads the
    result to the largest among the context-parallel ranks, which is unset or 0 where their batches are equal.
    """
    across_pcp = getattr(_EXTRA_CTX, "max_tokens_across_pcp", None) or 0
    return int(max(_EXTRA_CTX.max_tokens_across_dp, -(-across_pcp // get_dp_group().world_size)))


def graph_mode() -> str:
    """The kind of graph that the present batch is for. 0.30's second runner captures whole graphs with mode NONE."""
    mode: str = get_forward_context().cudagraph_runtime_mode.name
    return "FULL" if mode == "NONE" and npu.is_capturing() else mode


def server_obstacles(is_310p: bool) -> Reasons:
    ascend = get_ascend_config()
    return {
        "PyPTO does not run on a 310P": is_310p,
        "mix_placement is on": ascend.mix_placement,
        "xlite is on": ascend.xlite_graph_config.enabled,
    }


def experts_swap(comm_method: Any, experts: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Swap:
    def fused_experts(fused_experts_input: Any, quant_method: Any = None) -> Any:
        given = fused_experts_input
        return FusedExpertsResult(experts(given.hidden_states, given.topk_weights, given.topk_ids))

    return vars(comm_method), "fused_experts", fused_experts


class AscendLayer(Layer):
    @abc.abstractmethod
    def swaps(self, steps: Steps) -> Iterator[Swap]:
        """The names to replace for one call, so that the stock code leaves these steps out."""

    @contextlib.contextmanager
    def without(self, steps: Steps) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for swap in self.swaps(steps):
                stack.enter_context(swapped(*swap))
            yield

    def has_custom_scoring(self) -> bool:
        scoring = self.router.scoring_func
        return scoring not in SCORING_FUNCTIONS or (scoring == "sqrtsoftplus" and not self.router.renormalize)

    def routing_with(self, factor: float) -> Routing:
        router = self.router
        return Routing(
            top_k=router.top_k,
            scoring=router.scoring_func,
            renormalize=router.renormalize,
            groups=router.num_expert_group or 1,
            kept_groups=router.topk_group or router.num_expert_group or 1,
            group_score="top2_sum",  # as the stock op, with or without a bias
            factor=factor,
        )

    def dropped_gate(self) -> Reasons:
        """Before 0.35, the int8 path of the stock shared expert leaves out its gate."""
        is_gated = getattr(self.shared, "expert_gate", None) is not None
        is_int8 = hasattr(self.shared.down_proj, "weight_scale")
        skips_gate = is_int8 and self.experts.quant_type in (QuantType.W8A8, QuantType.W4A8)
        return {"this release drops the gate of a quantised shared expert, and we would not": is_gated and skips_gate}

    def runner_v1_counters(self) -> list[Tensor]:
        """Where the first model runner's expert balancing counts tokens."""
        counters = (getattr(self.experts, name, None) for name in ("moe_load", "load_counter"))
        return [counter for counter in counters if counter is not None]

    def expert_obstacles_with(self, activation_holder: Any, is_balanced: bool) -> Reasons:
        is_plain = activation_holder.activation.value == "silu" and not activation_holder.swiglu_limit
        return {
            "the experts are neither W8A8_DYNAMIC nor 16-bit": self.experts.quant_type
            not in (QuantType.W8A8, QuantType.NONE),
            "the experts have a bias": getattr(self.experts, "w13_bias", None) is not None,
            "experts are balanced among ranks": is_balanced,
            "the activation is not plain SwiGLU": not is_plain,
            "the routing weights apply to the input": self.experts.apply_router_weight_on_input,
        }
