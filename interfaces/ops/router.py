"""The router's arguments, which `gate`, `select_experts` and `moe_fusion` share."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pypto_moe.interfaces.ops import checks, strides
from pypto_moe.interfaces.ops.library import flatten
from pypto_moe.interfaces.runtime import dispatch
from pypto_moe.kernels.sizes import MAX_REDUCTION_ROWS
from pypto_moe.kernels.specs import GROUP_SCORES, Routing, usual_group_score
from pypto_moe.kernels.tiling.problem import GateOperands

MAX_VOCABULARY = 1 << 24  # the kernel clamps a token's id in fp32
MAX_HASHED_SLOTS = 32


def check_gate_weight(gate_weight: Tensor, hidden: int, device: torch.device) -> int:
    """Returns the number of experts."""
    num_experts, _ = checks.tensor("gate_weight", gate_weight, checks.FLOAT, ("E", hidden), device)
    checks.size("gate_weight", "rows (experts)", num_experts, checks.MAX_EXPERTS)
    return num_experts


def stored_gate(gate_weight: Tensor, hidden_states: Tensor) -> Tensor:
    """It may be NZ if it has the 16-bit type of the hidden states, since the cube then loads it as it is."""
    is_loaded_as_it_is = gate_weight.dtype == hidden_states.dtype != torch.float32
    return (strides.weight if is_loaded_as_it_is else strides.dense)("gate_weight", gate_weight)


def gate_operands(hidden_states: Tensor, gate_weight: Tensor) -> GateOperands:
    if hidden_states.dtype != gate_weight.dtype:
        return GateOperands.MIXED
    return GateOperands.BOTH_FP32 if gate_weight.dtype == torch.float32 else GateOperands.BOTH_16_BIT


def _routing(
    num_experts: int,
    has_bias: bool,
    *,
    top_k: Any,
    renormalize: Any,
    topk_group: Any,
    num_expert_group: Any,
    scoring_func: Any,
    group_score: Any,
    routed_scaling_factor: Any,
) -> Routing:
    """Check the options, and spell equivalent ones alike so that they share a compiled kernel."""
    top_k = checks.integer("top_k", top_k, 1, num_experts)
    checks.one_of("group_score", group_score, (None, *GROUP_SCORES))
    ungrouped = Routing(
        top_k=top_k,
        scoring=scoring_func,
        renormalize=checks.flag("renormalize", renormalize),
        factor=checks.real("routed_scaling_factor", routed_scaling_factor),
    )

    groups = (
        1 if num_expert_group is None else checks.integer("num_expert_group", num_expert_group, 1, MAX_REDUCTION_ROWS)
    )
    if num_experts % groups:
        raise ValueError(f"num_expert_group must divide the {num_experts} experts, got {groups}")
    if topk_group is None and groups > 1:
        raise ValueError(f"topk_group must be given with num_expert_group={groups}, got None")
    kept = 1 if topk_group is None else checks.integer("topk_group", topk_group, 1, groups)
    if kept == groups:
        return ungrouped

    members = num_experts // groups
    if top_k > kept * members:
        raise ValueError(f"top_k must be at most the {kept * members} experts of the kept groups, got {top_k}")
    group_score = group_score or usual_group_score(has_bias)
    if group_score == "top2_sum" and members < 2:
        raise ValueError("group_score must be 'max' when each group has one expert, got 'top2_sum'")
    if members == 1:  # the best experts are then the best groups
        return ungrouped
    return replace(ungrouped, groups=groups, kept_groups=kept, group_score=group_score)


@checks.remembered
def check_routing(num_experts: int, has_bias: bool, is_hashed: bool, **options: Any) -> tuple[int, str]:
    """K, and the routing as an operator takes it. Hash routing has no use for groups."""
    routing = _routing(num_experts, has_bias, **options)
    return routing.top_k, flatten(
        replace(routing, groups=1, kept_groups=1, group_score="max") if is_hashed else routing
    )


def check_table(tid2eid: Any, input_ids: Any, shape: tuple[int, int], device: torch.device) -> None:
    """The tensors of hash routing, if any, for outputs of this shape."""
    if tid2eid is None and input_ids is None:
        return
    num_tokens, top_k = shape
    if tid2eid is None or input_ids is None:
        absent = "tid2eid" if tid2eid is None else "input_ids"
        raise ValueError(f"{absent} must be given, since hash routing takes both tid2eid and input_ids, got None")
    vocabulary, _ = checks.tensor("tid2eid", tid2eid, checks.INDEX, ("vocabulary", top_k), device)
    checks.size("tid2eid", "rows", vocabulary, MAX_VOCABULARY)
    checks.size("tid2eid", "columns", top_k, MAX_HASHED_SLOTS)
    checks.tensor("input_ids", input_ids, checks.INDEX, (num_tokens,), device)


def table_tensors(tid2eid: Tensor | None, input_ids: Tensor | None, num_experts: int) -> dict[str, Tensor]:
    if tid2eid is None or input_ids is None:
        return {}
    if dispatch.sees_values(input_ids):
        checks.values_within("input_ids", input_ids, 0, len(tid2eid) - 1)
        checks.values_within("tid2eid", tid2eid[input_ids], 0, num_experts - 1)
    return {
        "tid2eid": strides.words(strides.dense("tid2eid", tid2eid)),
        "input_ids": strides.words(strides.activation("input_ids", input_ids).unsqueeze(1)),
    }


def outputs(
    weights: Tensor | None, ids: Tensor | None, shape: tuple[int, int], device: torch.device
) -> tuple[Tensor, Tensor]:
    return (
        checks.output("topk_weights", weights, torch.float32, shape, device),
        checks.output("topk_ids", ids, torch.int32, shape, device),
    )


def windows(topk_weights: Tensor | None, topk_ids: Tensor | None) -> tuple[dict[str, Tensor], tuple[int, int]]:
    """The kernel's two outputs, and its option `columns`."""
    if topk_weights is None or topk_ids is None:
        return {}, (0, 0)
    weights, weights_column = strides.window("topk_weights", topk_weights)
    ids, ids_column = strides.window("topk_ids", topk_ids)
    return {"topk_weights": weights, "topk_ids": ids}, (weights_column, ids_column)
