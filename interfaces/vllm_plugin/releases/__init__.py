"""Finds the module for the installed vllm-ascend by its private names, which a version string does not vouch for."""

import importlib
import pkgutil
from types import ModuleType
from typing import NamedTuple

from pypto_moe.interfaces.serving.trial import Unfit

MOE = "vllm_ascend.ops.fused_moe"
ROUTER, SHARED = f"{MOE}.router.fused_topk_router:AscendFusedTopKRouter", f"{MOE}.shared_experts"


class Names(NamedTuple):
    new: tuple[str, ...]  # any of these, which older releases lack, marks the release
    replaced: tuple[str, ...]  # we hide these for a call. If one were renamed, its step would silently run twice


RUNNER = (
    f"{MOE}.fused_moe:AscendMoERunner._forward_impl",
    f"{SHARED}:AscendSharedExperts.forward",
    f"{MOE}.moe_comm_method:MoECommMethod.fused_experts",
)
# From the newest to the oldest.
RELEASES = {
    "v0_35": Names(
        (f"{ROUTER}._compute_native_routing", f"{SHARED}:SharedExpertParallelMode.FINE_GRAINED_TENSOR_PARALLEL"),
        (*RUNNER, f"{ROUTER}._compute_native_routing"),
    ),
    "v0_30": Names((ROUTER, f"{SHARED}:SharedExpertParallelMode"), (*RUNNER, f"{ROUTER}._compute_routing")),
    "v0_23": Names(
        (f"{MOE}.fused_moe:AscendFusedMoE",),
        (
            f"{MOE}.fused_moe:AscendFusedMoE._forward_shared_experts",
            f"{MOE}.experts_selector:_select_experts_with_fusion_ops",
            f"{MOE}.moe_comm_method:MoECommMethod.fused_experts",
        ),
    ),
}


def _exists(name: str) -> bool:
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


def find() -> ModuleType:
    """Raises Unfit if a name is missing."""
    for module, names in RELEASES.items():
        if any(map(_exists, names.new)):
            if missing := [name for name in names.replaced if not _exists(name)]:
                raise Unfit(f"this vllm-ascend lacks {' and '.join(missing)}")
            return importlib.import_module(f"{__package__}.{module}")
    raise Unfit("this vllm-ascend has the MoE layer of no release that we know")
