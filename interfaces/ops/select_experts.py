"""`select_experts`: top-k routing."""

from collections.abc import Iterator

from torch import Tensor

from pypto_moe.interfaces.ops import checks, launches, router, strides
from pypto_moe.interfaces.ops.arguments import documented
from pypto_moe.interfaces.ops.library import allow_in_graph, operator, unflatten
from pypto_moe.interfaces.runtime.launch import Launch
from pypto_moe.kernels.catalog import SELECT_EXPERTS
from pypto_moe.kernels.specs import Routing
from pypto_moe.kernels.tiling.problem import Operands


@operator("topk_weights", "topk_ids")
def _select_experts(
    router_logits: Tensor,
    e_score_correction_bias: Tensor | None,
    tid2eid: Tensor | None,
    input_ids: Tensor | None,
    topk_weights: Tensor,
    topk_ids: Tensor,
    routing: str,
) -> Iterator[Launch]:
    num_tokens, num_experts = router_logits.shape
    if num_tokens == 0:
        return
    routes, columns = router.windows(topk_weights, topk_ids)
    tensors = {
        "router_logits": strides.activation("router_logits", router_logits),
        "bias": strides.row("e_score_correction_bias", e_score_correction_bias),
        **router.table_tensors(tid2eid, input_ids, num_experts),
        **routes,
    }
    yield launches.rowwise(
        SELECT_EXPERTS, (0, num_experts, 0, Operands()), tensors, routing=unflatten(Routing, routing), columns=columns
    )


@checks.remembered
def _check_inputs(router_logits: Tensor, bias: Tensor | None) -> tuple[int, int]:
    """Returns T and E."""
    num_tokens, num_experts = checks.token_matrix("router_logits", router_logits, checks.FLOAT, "E", checks.MAX_EXPERTS)
    if bias is not None:
        checks.tensor("e_score_correction_bias", bias, checks.FP32_OR_BF16, (num_experts,), router_logits.device)
    return num_tokens, num_experts


@documented(router_logits="fp32, bf16 or fp16 [T, E]: the logits of T tokens for E experts.")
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
    tid2eid: Tensor | None = None,
    input_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Choose each token's best experts, and their weights.

    Returns:
        `(topk_weights, topk_ids)`: fp32 and int32 [T, K], the best expert first.
    """
    num_tokens, num_experts = _check_inputs(router_logits, e_score_correction_bias)
    slots, routing = router.check_routing(
        num_experts,
        has_bias=e_score_correction_bias is not None,
        is_hashed=tid2eid is not None,
        top_k=top_k,
        renormalize=renormalize,
        topk_group=topk_group,
        num_expert_group=num_expert_group,
        scoring_func=scoring_func,
        group_score=group_score,
        routed_scaling_factor=routed_scaling_factor,
    )
    inputs, shape = (router_logits, e_score_correction_bias, tid2eid, input_ids), (num_tokens, slots)
    router.check_table(tid2eid, input_ids, shape, router_logits.device)
    weights, ids = router.outputs(topk_weights, topk_ids, shape, router_logits.device)
    weights, ids = _select_experts(*inputs, weights, ids, routing, not (topk_weights is topk_ids is None))
    return weights, ids
