"""`moe_fusion`: gate, routing and shared expert in one launch."""

from typing import Any

import torch
from torch import Tensor

from pypto_moe.interfaces import checks, memory
from pypto_moe.interfaces.library import allow_in_graph, flatten, operator, unflatten
from pypto_moe.interfaces.ops import ffn, launches, router
from pypto_moe.kernels.catalog import MOE_FUSION
from pypto_moe.kernels.specs import Activation, Routing
from pypto_moe.kernels.tiling.problem import Problem, bucket

NO_ROUTING = 1, False, None, None, "sigmoid", None, 1.0  # options that any gate allows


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
) -> None:
    (num_tokens, hidden), num_experts = hidden_states.shape, gate_weight.shape[0]
    if num_tokens == 0:
        return
    routes, columns = router.windows(topk_weights, topk_ids)
    shared: dict[str, Tensor | None] = {}
    transposed, intermediate = (False, False), 0
    if w13 is not None and w2 is not None:
        (shared, transposed), intermediate = (
            ffn.shared_launch(w13, w13_scale, w2, w2_scale, shared_gate_weight),
            w2.shape[0],
        )
    tensors = {
        "hidden_states": memory.activation("hidden_states", hidden_states),
        "gate_weight": memory.dense("gate_weight", gate_weight),
        "bias": memory.row("e_score_bias", e_score_bias),
        **router.table_tensors(tid2eid, input_ids, num_experts),
        **shared,
        **routes,
        "ffn_res": memory.optional("ffn_res", ffn_res),
        "router_logits": memory.optional("router_logits_out", router_logits_out),
    }
    operands = ffn.shared_operands(w2, router.gate_operands(hidden_states, gate_weight))
    problem = Problem(MOE_FUSION.name, bucket(num_tokens), hidden, num_experts, intermediate, operands)
    specs = {"routing": unflatten(Routing, routing), "activation": unflatten(Activation, activation)}
    launches.rowwise(MOE_FUSION, problem, tensors, **specs, columns=columns, transposed=transposed)


@checks.remembered
def _check_inputs(
    hidden_states: Tensor, gate_weight: Tensor, bias: Any, tid2eid: Any, input_ids: Any, *rest: Any
) -> tuple[int, int, int, tuple[str, str]]:
    """`rest` is the shared expert's five tensors, SwiGLU's three numbers, and the routing options."""
    shared, swiglu, options = rest[:5], rest[5:8], rest[8:]
    num_tokens, hidden = checks.token_matrix("hidden_states", hidden_states, checks.FLOAT16, "H", checks.MAX_WIDTH)
    device = hidden_states.device
    num_experts = router.check_gate_weight(gate_weight, hidden, device)
    if bias is not None:
        checks.tensor("e_score_bias", bias, checks.FP32_OR_BF16, (num_experts,), device)
    routing = router.check_table(
        tid2eid, input_ids, router.check_routing(num_experts, bias, *options), num_tokens, device
    )
    activation = ffn.check_activation(*swiglu)
    if any(tensor is not None for tensor in shared):
        ffn.check_shared(hidden_states, *shared)
    else:
        activation = Activation()  # unused, so it must not make another variant
    return num_tokens, hidden, routing.top_k, (flatten(routing), flatten(activation))


@allow_in_graph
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
    swiglu_limit: float | None = None,
    swiglu_alpha: float = 1.0,
    swiglu_beta: float = 0.0,
    shared_gate_weight: Tensor | None = None,
    router_logits_out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Any]:
    """`gate`, `select_experts` and `ffn_shared_expert_quant` as one kernel.

    Returns weights, ids and `ffn_res`, which is None if the shared expert's four tensors are.
    """
    inputs = (
        hidden_states,
        gate_weight,
        e_score_bias,
        tid2eid,
        input_ids,
        w13,
        w13_scale,
        w2,
        w2_scale,
        shared_gate_weight,
    )
    options = top_k, renormalize, topk_group, num_expert_group, scoring_func, group_score, routed_scaling_factor
    num_tokens, hidden, slots, specs = _check_inputs(*inputs, swiglu_limit, swiglu_alpha, swiglu_beta, *options)
    device, result = hidden_states.device, None
    weights, ids = router.outputs(topk_weights, topk_ids, (num_tokens, slots), device)
    if w2 is not None:
        result = checks.output("ffn_res", ffn_res, hidden_states.dtype, (num_tokens, hidden), device)
    elif ffn_res is not None:
        raise ValueError(f"ffn_res must be None without a shared expert, got {type(ffn_res).__name__}")
    if router_logits_out is not None:
        checks.output("router_logits_out", router_logits_out, torch.float32, (num_tokens, gate_weight.shape[0]), device)
    has_given_output = not (topk_weights is topk_ids is ffn_res is router_logits_out is None)
    weights, ids, result, _ = _moe_fusion(*inputs, weights, ids, result, router_logits_out, *specs, has_given_output)
    return weights, ids, result


@allow_in_graph
def logits_and_shared(
    gate_weight: Tensor,
    hidden_states: Tensor,
    w13: Tensor | None,
    w13_scale: Tensor | None,
    w2: Tensor | None,
    w2_scale: Tensor | None,
    *,
    swiglu_limit: float | None = None,
    swiglu_alpha: float = 1.0,
    swiglu_beta: float = 0.0,
    shared_gate_weight: Tensor | None = None,
) -> tuple[Tensor, Any]:
    """The same launch without the top-k, for a caller that routes elsewhere. Returns fp32 logits and `ffn_res`."""
    inputs = hidden_states, gate_weight, None, None, None, w13, w13_scale, w2, w2_scale, shared_gate_weight
    num_tokens, hidden, _, specs = _check_inputs(*inputs, swiglu_limit, swiglu_alpha, swiglu_beta, *NO_ROUTING)
    logits = hidden_states.new_empty(num_tokens, gate_weight.shape[0], dtype=torch.float32)
    result = None if w2 is None else hidden_states.new_empty(num_tokens, hidden)
    _, _, result, logits = _moe_fusion(*inputs, None, None, result, logits, *specs, False)
    return logits, result
