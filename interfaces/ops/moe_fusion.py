"""`moe_fusion`: gate, routing and shared expert in one launch."""

from typing import Any

from torch import Tensor

from pypto_moe.interfaces import checks, memory
from pypto_moe.interfaces.library import allow_in_graph, flatten, operator, unflatten
from pypto_moe.interfaces.ops import launches, router, shared_expert
from pypto_moe.kernels.catalog import MOE_FUSION
from pypto_moe.kernels.specs import Routing
from pypto_moe.kernels.tiling.problem import Problem, bucket


@operator("topk_weights", "topk_ids", "ffn_res")
def _moe_fusion(
    hidden_states: Tensor,
    gate_weight: Tensor,
    e_score_bias: Tensor | None,
    w13: Tensor,
    w13_scale: Tensor,
    w2: Tensor,
    w2_scale: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    ffn_res: Tensor,
    routing: str,
) -> None:
    num_tokens, hidden = hidden_states.shape
    if num_tokens == 0:
        return
    routes, columns = router.windows(topk_weights, topk_ids)
    tensors = {
        "hidden_states": memory.activation("hidden_states", hidden_states),
        "gate_weight": memory.dense("gate_weight", gate_weight),
        "bias": memory.row("e_score_bias", e_score_bias),
        **shared_expert.tensors(w13, w13_scale, w2, w2_scale),
        **routes,
        "ffn_res": memory.dense("ffn_res", ffn_res),
    }
    operands = router.gate_operands(hidden_states, gate_weight)
    problem = Problem("moe_fusion", bucket(num_tokens), hidden, gate_weight.shape[0], w2.shape[0], operands)
    launches.rowwise(MOE_FUSION, problem, tensors, routing=unflatten(Routing, routing), columns=columns)


@checks.remembered
def _check_inputs(
    hidden_states: Tensor,
    gate_weight: Tensor,
    bias: Tensor | None,
    w13: Tensor,
    w13_scale: Tensor,
    w2: Tensor,
    w2_scale: Tensor,
    *options: Any,
) -> tuple[int, int, int, str]:
    num_tokens, hidden = checks.token_matrix("hidden_states", hidden_states, checks.FLOAT16, "H", checks.MAX_WIDTH)
    device = hidden_states.device
    num_experts = router.check_gate_weight(gate_weight, hidden, device)
    if bias is not None:
        checks.tensor("e_score_bias", bias, checks.FP32_OR_BF16, (num_experts,), device)
    routing = router.check_routing(num_experts, bias, *options)
    shared_expert.check(w13, w13_scale, w2, w2_scale, hidden, device)
    return num_tokens, hidden, routing.top_k, flatten(routing)


@allow_in_graph
def moe_fusion(
    gate_weight: Tensor,
    hidden_states: Tensor,
    top_k: int,
    renormalize: bool,
    topk_group: int | None,
    num_expert_group: int | None,
    e_score_bias: Tensor | None,
    w13: Tensor,
    w13_scale: Tensor,
    w2: Tensor,
    w2_scale: Tensor,
    topk_weights: Tensor | None = None,
    topk_ids: Tensor | None = None,
    ffn_res: Tensor | None = None,
    *,
    scoring_func: str = "sigmoid",
    group_score: str | None = None,
    routed_scaling_factor: float = 1.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """`gate`, `select_experts` and `ffn_shared_expert_quant` as one kernel. Returns weights, ids and `ffn_res`."""
    bias, ffn = e_score_bias, (w13, w13_scale, w2, w2_scale)
    options = top_k, renormalize, topk_group, num_expert_group, scoring_func, group_score, routed_scaling_factor
    num_tokens, hidden, slots, routing = _check_inputs(hidden_states, gate_weight, bias, *ffn, *options)
    device = hidden_states.device
    weights, ids = router.outputs(topk_weights, topk_ids, (num_tokens, slots), device)
    result = checks.output("ffn_res", ffn_res, hidden_states.dtype, (num_tokens, hidden), device)
    has_given_output = not (topk_weights is topk_ids is ffn_res is None)
    _moe_fusion(hidden_states, gate_weight, bias, *ffn, weights, ids, result, routing, has_given_output)
    return weights, ids, result


def moe_fusion_pto(
    gate_layer: Any,
    hidden_states: Tensor,
    share_layer: Any,
    top_k: int,
    renormalize: bool,
    topk_group: int | None = None,
    num_expert_group: int | None = None,
    e_score_correction_bias: Tensor | None = None,
    **keywords: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """`moe_fusion` with the weights of vLLM's gate and shared-expert modules."""
    gate_weight, ffn = layer_weights(gate_layer, share_layer)
    routing = top_k, renormalize, topk_group, num_expert_group, e_score_correction_bias
    return moe_fusion(gate_weight, hidden_states, *routing, *ffn, **keywords)


def layer_weights(gate_layer: Any, share_layer: Any) -> tuple[Tensor, tuple[Tensor, Tensor, Tensor, Tensor]]:
    """The gate weight, and w13, its scale, w2 and its scale."""
    if not hasattr(gate_layer, "weight"):
        raise TypeError(f"gate_layer must have a weight, got a {type(gate_layer).__name__} without one")
    for name in ("gate_up_proj", "down_proj"):
        for part in ("weight", "weight_scale"):
            if not hasattr(getattr(share_layer, name, None), part):
                raise TypeError(f"share_layer must have {name}.{part}, got a {type(share_layer).__name__} without it")
    up, down = share_layer.gate_up_proj, share_layer.down_proj
    return gate_layer.weight, (up.weight, up.weight_scale.flatten(), down.weight, down.weight_scale.flatten())
