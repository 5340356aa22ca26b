"""How vllm-ascend 0.35 differs from 0.30."""

from collections.abc import Iterator

from vllm.config import get_current_vllm_config
from vllm.distributed import get_ep_group
from vllm.forward_context import is_forward_context_available
from vllm_ascend.ascend_config import get_ascend_config
from vllm_ascend.ascend_forward_context import use_cann_megamoe
from vllm_ascend.device.device_config import get_ascend_device_type
from vllm_ascend.ops.fused_moe.shared_experts import SharedExpertParallelMode as Mode

from pypto_moe.interfaces.vllm_plugin.layer import Reasons, Steps
from pypto_moe.interfaces.vllm_plugin.releases import v0_30
from pypto_moe.interfaces.vllm_plugin.releases.common import Swap
from pypto_moe.kernels.specs import Routing

MODULE, forward_context = v0_30.MODULE, v0_30.runner_v2_context
A2_NODE = 8  # NPUs


def _megamoe_spans_a2_nodes() -> bool:
    """MegaMoe's vector cores write straight into the other ranks' buffers, except between A2 nodes.

    There it hands the writes to HCCL, which may serve them from the AI CPUs that PyPTO's schedulers wait for.
    """
    is_a2 = get_ascend_device_type().name == "A2"
    return is_a2 and use_cann_megamoe(get_current_vllm_config()) and get_ep_group().world_size > A2_NODE


def obstacles() -> Reasons:
    return v0_30.obstacles() | {
        "expert offload is on": get_ascend_config().expert_offload_config.enabled,
        "MegaMoe between A2 nodes may take the AI CPUs that PyPTO schedules on": _megamoe_spans_a2_nodes(),
    }


class StockLayer(v0_30.StockLayer):
    TOP_K = "_compute_native_routing"

    def obstacles(self) -> Reasons:
        return super().obstacles() | {"DeepGEMM's MegaMoe runs the gate": self.config.deepgemm_mega_moe}

    def shared_obstacles(self) -> Reasons:
        return {
            "MegaMoe runs it": self.executor.megamoe_shared_weights_ready,
            "shared_expert_tensor_parallel_size gives it the tokens of other data-parallel ranks too": (
                self.executor.parallel_mode() is Mode.FINE_GRAINED_TENSOR_PARALLEL
            ),
        }

    def routing(self) -> Routing:
        # In a batch whose shared expert runs inside MegaMoe, the top-k applies the factor, and in others the runner
        # does. The stock layer settles that only after our launch, so we have it do so now.
        if is_forward_context_available():
            self.module._sync_router_routed_scaling_factor(self.module._megamoe_shared_expert_fused)
        return super().routing()

    def swaps(self, steps: Steps) -> Iterator[Swap]:
        yield from super().swaps(steps)
        if steps.route:  # our top-k does not map experts to their replicas, so the router must do that after it
            yield vars(self.router), "_use_gating_top_k_with_map", False
