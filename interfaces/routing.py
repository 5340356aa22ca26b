"""The routing options that `select_experts` and `moe_fusion` share."""

import functools
from typing import Any, NamedTuple

import torch

from pypto_moe.interfaces import checks
from pypto_moe.kernels.config import MAX_REDUCTION_ROWS, Routing

# Building a frozen dataclass takes longer than finding it.
cached_routing = functools.lru_cache(maxsize=256)(Routing)


class Options(NamedTuple):
    top_k: int
    renormalize: bool
    scoring: str
    groups: int
    kept_groups: int
    group_score: str
    factor: float


def check_options(
    num_experts: int,
    bias: torch.Tensor | None,
    top_k: Any,
    renormalize: Any,
    topk_group: Any,
    num_expert_group: Any,
    scoring_func: Any,
    group_score: Any,
    routed_scaling_factor: Any,
) -> Options:
    """Check the options, and spell equivalent ones alike so that they share a compiled kernel."""
    top_k = checks.integer("top_k", top_k, 1, num_experts)
    checks.flag("renormalize", renormalize)
    checks.one_of("scoring_func", scoring_func, ("sigmoid", "softmax"))
    checks.one_of("group_score", group_score, (None, "top2_sum", "max"))
    factor = checks.real("routed_scaling_factor", routed_scaling_factor)

    groups = (
        1 if num_expert_group is None else checks.integer("num_expert_group", num_expert_group, 1, MAX_REDUCTION_ROWS)
    )
    if num_experts % groups:
        raise ValueError(f"num_expert_group must divide the {num_experts} experts, got {groups}")
    if topk_group is None and groups > 1:
        raise ValueError(f"topk_group must be given with num_expert_group={groups}, got None")
    kept = 1 if topk_group is None else checks.integer("topk_group", topk_group, 1, groups)
    if kept == groups:
        return Options(top_k, renormalize, scoring_func, 1, 1, "max", factor)

    members = num_experts // groups
    if top_k > kept * members:
        raise ValueError(f"top_k must be at most the {kept * members} experts of the kept groups, got {top_k}")
    group_score = group_score or ("max" if bias is None else "top2_sum")
    if group_score == "top2_sum" and members < 2:
        raise ValueError("group_score must be 'max' when each group has one expert, got 'top2_sum'")
    return Options(top_k, renormalize, scoring_func, groups, kept, group_score, factor)
