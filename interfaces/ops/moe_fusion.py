"""`moe_fusion`: gate, routing and shared expert in one launch."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from pypto_moe.interfaces.ops import checks, ffn, launches, router, strides
from pypto_moe.interfaces.ops.arguments import ROUTER, documented
from pypto_moe.interfaces.ops.library import allow_in_graph, flatten, operator, unflatten
from pypto_moe.interfaces.runtime.launch import Launch
from pypto_moe.kernels.catalog import MOE_FUSION
from pypto_moe.kernels.specs import Routing, takes_activation

NO_ROUTING = flatten(Routing(top_k=1, renormalize=False))  # for a launch with no top-k, which reads none of it


@operator("topk_weights", "topk_ids", "ffn_res", "router_logits_out")
def _moe_fusion(
    hidden_states: Tensor,
    gate_weight: Tensor,
    e_score_bias: Tensor | None,
    tid2eid: Tensor | None,
    input_ids: Tensor | None,
    w13: Tensor | None,
    w13_scale: Tensor | None,
    w2: Tensor | None,
    w2_scale: Tensor | None,
    shared_gate_weight: Tensor | None,
    topk_weights: Tensor | None,
    topk_ids: Tensor | None,
    ffn_res: Tensor | None,
    router_logits_out: Tensor | None,
    routing: str,
    activation: str,
    mx_round_up: bool,
) -> Iterator[Launch]:
    (num_tokens, hidden), num_experts = hidden_states.shape, gate_weight.shape[0]
    if num_tokens == 0:
        return
    routes, columns = router.windows(topk_weights, topk_ids)
    shared: dict[str, Tensor | None] = {}
    options, intermediate = ffn.NO_SHARED_EXPERT, 0
    if w13 is not None and w2 is not None:
        shared, options = ffn.shared_launch(w13, w13_scale, w2, w2_scale, shared_gate_weight, activation, mx_round_up)
        intermediate = w2.shape[0]
    tensors = {
        "hidden_states": strides.activation("hidden_states", hidden_states),
        "gate_weight": router.stored_gate(gate_weight, hidden_states),
        "bias": strides.row("e_score_bias", e_score_bias),
        **router.table_tensors(tid2eid, input_ids, num_experts),
        **shared,
        **routes,
        "ffn_res": strides.optional("ffn_res", ffn_res),
        "router_logits": strides.optional("router_logits_out", router_logits_out),
    }
    operands = ffn.shared_operands(options, router.gate_operands(hidden_states, gate_weight))
    sizes = hidden, num_experts, intermediate, operands
    yield launches.rowwise(MOE_FUSION, sizes, tensors, routing=unflatten(Routing, routing), columns=columns, **options)


@checks.remembered
def _check_inputs(
    hidden_states: Tensor,
    gate_weight: Tensor,
    bias: Any,
    w13: Any,
    w13_scale: Any,
    w2: Any,
    w2_scale: Any,
    shared_gate_weight: Any,
    activation: str,
    mx_round_up: Any,
) -> tuple[int, int, int]:
    """Returns T, H and E."""
    num_tokens, hidden = checks.token_matrix("hidden_states", hidden_states, checks.FLOAT16, "H", checks.MAX_WIDTH)
    num_experts = router.check_gate_weight(gate_weight, hidden, hidden_states.device)
    if bias is not None:
        checks.tensor("e_score_bias", bias, checks.FP32_OR_BF16, (num_experts,), hidden_states.device)
    if any(tensor is not None for tensor in (w13, w13_scale, w2, w2_scale, shared_gate_weight)):
        ffn.check_shared(hidden_states, w13, w13_scale, w2, w2_scale, shared_gate_weight, activation, mx_round_up)
    return num_tokens, hidden, num_experts


@documented(e_score_bias=ROUTER["e_score_correction_bias"])
@allow_in_graph
@takes_activation
def moe_fusion(
    gate_weight: Tensor,
    hidden_states: Tensor,
    top_k: int,
    renormalize: bool,
    topk_group: int | None,
    num_expert_group: int | None,
    e_score_bias: Tensor | None,
    w13: Tensor | None,
    w13_scale: Tensor | None,
    w2: Tensor | None,
    w2_scale: Tensor | None,
    topk_weights: Tensor | None = None,
    topk_ids: Tensor | None = None,
    ffn_res: Tensor | None = None,
    *,
    scoring_func: str = "sigmoid",
    group_score: str | None = None,
    routed_scaling_factor: float = 1.0,
    tid2eid: Tensor | None = None,
    input_ids: Tensor | None = None,
    shared_gate_weight: Tensor | None = None,
    router_logits_out: Tensor | None = None,
    mx_round_up: bool = False,
    **activation: Any,
) -> tuple[Tensor, Tensor, Any]:
    """`gate`, `select_experts` and `ffn_shared_expert_quant` in one launch.

    With None for `w13`, `w2` and their scales, it runs the gate and top-k alone. It writes the logits
    only if `router_logits_out` is given.

    Returns:
        `(topk_weights, topk_ids, ffn_res)`. The weights and ids are fp32 and int32 [T, K], the best
        expert first. `ffn_res` is [T, H] in the type of `hidden_states`, or None without a shared expert.
    """
    shared, spec = (w13, w13_scale, w2, w2_scale, shared_gate_weight), ffn.check_activation(**activation)
    num_tokens, hidden, num_experts = _check_inputs(
        hidden_states, gate_weight, e_score_bias, *shared, spec, mx_round_up
    )
    slots, routing = router.check_routing(
        num_experts,
        has_bias=e_score_bias is not None,
        is_hashed=tid2eid is not None,
        top_k=top_k,
        renormalize=renormalize,
        topk_group=topk_group,
        num_expert_group=num_expert_group,
        scoring_func=scoring_func,
        group_score=group_score,
        routed_scaling_factor=routed_scaling_factor,
    )
    inputs, device, result = (hidden_states, gate_weight, e_score_bias, tid2eid, input_ids), hidden_states.device, None
    router.check_table(tid2eid, input_ids, (num_tokens, slots), device)
    weights, ids = router.outputs(topk_weights, topk_ids, (num_tokens, slots), device)
    if w2 is not None:
        result = checks.output("ffn_res", ffn_res, hidden_states.dtype, (num_tokens, hidden), device)
    elif ffn_res is not None:
        raise ValueError(f"ffn_res must be None without a shared expert, got {type(ffn_res).__name__}")
    if router_logits_out is not None:
        checks.output("router_logits_out", router_logits_out, torch.float32, (num_tokens, num_experts), device)
    has_given_output = not (topk_weights is topk_ids is ffn_res is router_logits_out is None)
    weights, ids, result, _ = _moe_fusion(
        *inputs, *shared, weights, ids, result, router_logits_out, routing, spec, bool(mx_round_up), has_given_output
    )
    return weights, ids, result


@documented()
@allow_in_graph
@takes_activation
def logits_and_shared(
    gate_weight: Tensor,
    hidden_states: Tensor,
    w13: Tensor | None,
    w13_scale: Tensor | None,
    w2: Tensor | None,
    w2_scale: Tensor | None,
    *,
    shared_gate_weight: Tensor | None = None,
    mx_round_up: bool = False,
    **activation: Any,
) -> tuple[Tensor, Any]:
    """`moe_fusion` without the top-k, for a caller that routes elsewhere.

    With None for `w13`, `w2` and their scales, it runs the gate alone.

    Returns:
        `(router_logits, ffn_res)`. The logits are fp32 [T, E]. `ffn_res` is [T, H] in the type of
        `hidden_states`, or None without a shared expert.
    """
    shared, spec = (w13, w13_scale, w2, w2_scale, shared_gate_weight), ffn.check_activation(**activation)
    num_tokens, hidden, num_experts = _check_inputs(hidden_states, gate_weight, None, *shared, spec, mx_round_up)
    logits = hidden_states.new_empty(num_tokens, num_experts, dtype=torch.float32)
    result = None if w2 is None else hidden_states.new_empty(num_tokens, hidden)
    inputs = hidden_states, gate_weight, None, None, None, *shared
    _, _, result, logits = _moe_fusion(*inputs, None, None, result, logits, NO_ROUTING, spec, bool(mx_round_up), False)
    return logits, result
