"""Each op in plain torch, with the same signature. These exist to be compared against; no op calls them."""

from typing import Any

import torch
from torch import Tensor

from pypto_moe.interfaces.ops.moe_fusion import layer_weights


def _deliver(result: Tensor, out: Tensor | None) -> Tensor:
    return result if out is None else out.copy_(result)


def _quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """fp32 rows as whole numbers in the int8 range, and their scales."""
    scale = x.abs().amax(dim=-1, keepdim=True).clamp(min=1e-30) / 127
    return (x / scale).round(), scale


def _exact_matmul(x: Tensor, w: Tensor) -> Tensor:
    """The product without accumulation error, on the CPU because NPUs lack fp64."""
    return (x.cpu().double() @ w.cpu().double()).float().to(x.device)


def _w8a8_linear(x: Tensor, w: Tensor, w_scale: Tensor) -> Tensor:
    quantized, scale = _quantize(x)
    return _exact_matmul(quantized, w) * scale * w_scale.float()


def _swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return gate / (torch.exp(-gate) + 1) * up


def gate(hidden_states: Tensor, gate_weight: Tensor, router_logits_out: Tensor | None = None) -> Tensor:
    return _deliver(_exact_matmul(hidden_states, gate_weight.T), router_logits_out)


def routing_choices(
    router_logits: Tensor,
    bias: Tensor | None,
    topk_group: int | None,
    num_expert_group: int | None,
    scoring_func: str,
    group_score: str | None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The scores, the values that experts are ranked by, and those that groups are ranked by, if any."""
    logits = router_logits.float()
    scores = logits.sigmoid() if scoring_func == "sigmoid" else logits.softmax(dim=-1)
    choice = scores if bias is None else scores + bias.float()
    if not (num_expert_group and topk_group and topk_group < num_expert_group):
        return scores, choice, None
    grouped = choice.unflatten(-1, (num_expert_group, -1))
    by_two_best = bias is not None if group_score is None else group_score == "top2_sum"
    ranking = grouped.topk(2 if by_two_best else 1).values.sum(dim=-1)
    excluded = torch.ones_like(ranking, dtype=torch.bool).scatter(1, ranking.topk(topk_group).indices, False)
    return scores, grouped.masked_fill(excluded[..., None], -torch.inf).flatten(1), ranking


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
    scores, choice, _ = routing_choices(
        router_logits, e_score_correction_bias, topk_group, num_expert_group, scoring_func, group_score
    )
    ids = choice.topk(top_k).indices
    weights = scores.gather(1, ids)
    if renormalize:
        weights = weights / (weights.sum(dim=-1, keepdim=True) + 1e-20)
    return _deliver(weights * routed_scaling_factor, topk_weights), _deliver(ids.int(), topk_ids)


def ffn_shared_expert_quant(
    hidden_states: Tensor, w13: Tensor, w13_scale: Tensor, w2: Tensor, w2_scale: Tensor, ffn_res: Tensor | None = None
) -> Tensor:
    activation = _swiglu(_w8a8_linear(hidden_states.float(), w13, w13_scale))
    return _deliver(_w8a8_linear(activation, w2, w2_scale).to(hidden_states.dtype), ffn_res)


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
    weights, ids = select_experts(
        gate(hidden_states, gate_weight),
        *(top_k, renormalize, topk_group, num_expert_group, e_score_bias, topk_weights, topk_ids),
        scoring_func=scoring_func,
        group_score=group_score,
        routed_scaling_factor=routed_scaling_factor,
    )
    return weights, ids, ffn_shared_expert_quant(hidden_states, w13, w13_scale, w2, w2_scale, ffn_res)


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
    gate_weight, ffn = layer_weights(gate_layer, share_layer)
    routing = top_k, renormalize, topk_group, num_expert_group, e_score_correction_bias
    return moe_fusion(gate_weight, hidden_states, *routing, *ffn, **keywords)
