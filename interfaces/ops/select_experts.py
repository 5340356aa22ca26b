"""`select_experts`: top-k routing."""

from torch import Tensor

from pypto_moe.interfaces import checks, memory
from pypto_moe.interfaces.library import allow_in_graph, operator
from pypto_moe.interfaces.ops import common
from pypto_moe.interfaces.routing import cached_routing, check_options
from pypto_moe.kernels.tiling.problem import Problem, bucket


@operator("topk_weights", "topk_ids")
def _select_experts(
    router_logits: Tensor,
    bias: Tensor | None,
    topk_weights: Tensor,
    topk_ids: Tensor,
    top_k: int,
    renormalize: bool,
    scoring: str,
    groups: int,
    kept_groups: int,
    group_score: str,
    factor: float,
) -> None:
    num_tokens, num_experts = router_logits.shape
    if num_tokens == 0:
        return
    weights, weights_column = memory.window("topk_weights", topk_weights)
    ids, ids_column = memory.window("topk_ids", topk_ids)
    tensors = {
        "router_logits": memory.activation("router_logits", router_logits),
        "e_score_correction_bias": common.optional_row("e_score_correction_bias", bias, router_logits),
        "topk_weights": weights,
        "topk_ids": ids,
    }
    routing = cached_routing(
        top_k,
        renormalize,
        scoring,
        groups,
        kept_groups,
        group_score,
        factor,
        bias is not None,
        weights_column,
        ids_column,
    )
    common.launch_rowwise(Problem("select_experts", bucket(num_tokens), 0, num_experts), tensors, 2, routing)


@allow_in_graph
def select_experts(
    router_logits: Tensor,
    top_k: int,
    renormalize: bool,
    topk_group: int | None = None,
    num_expert_group: int | None = None,
    e_score_correction_bias: Tensor | None = None,
    topk_weights: Tensor | None = None,
    topk_ids: Tensor | None = None,
    *,
    scoring_func: str = "sigmoid",
    group_score: str | None = None,
    routed_scaling_factor: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """fp32 weights and int32 ids [T, K] of each token's best experts, best first.

    The outputs may be column slices of wider buffers.
    """
    num_tokens, num_experts = checks.token_matrix("router_logits", router_logits, checks.FLOAT, "E", checks.MAX_EXPERTS)
    device, bias = router_logits.device, e_score_correction_bias
    if bias is not None:
        checks.tensor("e_score_correction_bias", bias, checks.FP32_OR_BF16, (num_experts,), device)
    options = check_options(
        num_experts,
        bias,
        top_k,
        renormalize,
        topk_group,
        num_expert_group,
        scoring_func,
        group_score,
        routed_scaling_factor,
    )
    weights, ids = common.topk_outputs(topk_weights, topk_ids, (num_tokens, options.top_k), device)
    _select_experts(router_logits, bias, weights, ids, *options)
    return weights, ids
