"""Each op in plain torch, with the same signature. These exist to be compared against; no op calls them."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pypto_moe.kernels.specs import GROUP_SCORES, Activation, require_member, takes_activation


def _deliver(result: Tensor, out: Tensor | None) -> Tensor:
    return result if out is None else out.copy_(result)


def _quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """fp32 rows as whole numbers in the int8 range, and their scales."""
    scale = x.abs().amax(dim=-1, keepdim=True).clamp(min=1e-30) / 127
    return (x / scale).round(), scale


def _exact_matmul(x: Tensor, w: Tensor) -> Tensor:
    """The product without accumulation error, on the CPU because NPUs lack fp64."""
    return (x.cpu().double() @ w.cpu().double()).float().to(x.device)


def _quantize_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.abs().amax(dim=-1, keepdim=True).clamp(min=1e-30) / 448
    return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def _mx_linear(x: Tensor, w: Tensor, w_scale: Tensor, rounds_up: bool) -> Tensor:
    """Each 32 values of a row share a power of two. The result has the type of `x`."""
    blocks = x.cpu().double().unflatten(1, (-1, 32))
    peak = blocks.abs().amax(-1, keepdim=True)
    exponent = (peak / 448).log2().ceil() if rounds_up else peak.log2().floor() - 8
    scale = exponent.clamp(min=-127).exp2()
    rounded = (blocks / scale).clamp(-448, 448).float().to(torch.float8_e4m3fn).double() * scale
    exponents = w_scale.view(torch.uint8).cpu().mT.flatten(0, 1).double() - 127
    weight = w.cpu().double() * exponents.where(exponents < 128, torch.nan).exp2().repeat_interleave(32, 0)
    return (rounded.flatten(1) @ weight).to(x)


def _shared_linear(x: Tensor, w: Tensor, w_scale: Tensor | None) -> Tensor:
    if w_scale is None:
        return _exact_matmul(x.to(w.dtype), w)
    quantized, scale = _quantize(x)
    return _exact_matmul(quantized, w) * scale * w_scale.float()


def _swiglu(x: Tensor, activation: Activation) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    if activation.swiglu_limit is not None:
        gate, up = gate.clamp(max=activation.swiglu_limit), up.clamp(-activation.swiglu_limit, activation.swiglu_limit)
    return gate / (torch.exp(-activation.swiglu_alpha * gate) + 1) * (up + activation.swiglu_beta)


def _situ(x: Tensor, activation: Activation) -> Tensor:
    (gate, up), beta, linear_beta = x.chunk(2, dim=-1), activation.situ_beta, activation.situ_linear_beta
    up = up if linear_beta is None else linear_beta * torch.tanh(up / linear_beta)
    return beta * torch.tanh(gate / beta) * torch.sigmoid(gate) * up


ACTIVATIONS: dict[str, Callable[[Tensor, Activation], Tensor]] = {
    "swiglu": _swiglu,
    "situ": _situ,
    "gelu": lambda x, activation: torch.nn.functional.gelu(x),
}
SCORING_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": torch.sigmoid,
    "softmax": lambda logits: logits.softmax(dim=-1),
    "sqrtsoftplus": lambda logits: torch.nn.functional.softplus(logits).sqrt(),
}


def activate(x: Tensor, activation: Activation) -> Tensor:
    return ACTIVATIONS[activation.name](x, activation)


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
    require_member("scoring_func", scoring_func, SCORING_FUNCTIONS)
    require_member("group_score", group_score, (None, *GROUP_SCORES))
    scores = SCORING_FUNCTIONS[scoring_func](router_logits.float())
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
    tid2eid: Tensor | None = None,
    input_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    scores, choice, _ = routing_choices(
        router_logits, e_score_correction_bias, topk_group, num_expert_group, scoring_func, group_score
    )
    ids = choice.topk(top_k).indices if tid2eid is None else tid2eid[input_ids].long()
    weights = scores.gather(1, ids)
    if renormalize:
        weights = weights / (weights.sum(dim=-1, keepdim=True) + 1e-20)
    return _deliver(weights * routed_scaling_factor, topk_weights), _deliver(ids.int(), topk_ids)


@takes_activation
def ffn_shared_expert_quant(
    hidden_states: Tensor,
    w13: Tensor,
    w13_scale: Tensor | None,
    w2: Tensor,
    w2_scale: Tensor | None,
    ffn_res: Tensor | None = None,
    *,
    shared_gate_weight: Tensor | None = None,
    mx_round_up: bool = False,
    **activation: Any,
) -> Tensor:
    spec, opening = Activation.from_keywords(**activation), hidden_states.new_ones((), dtype=torch.float32)
    if shared_gate_weight is not None:
        opening = _exact_matmul(hidden_states, shared_gate_weight.reshape(-1, 1)).sigmoid()
    if w13.dtype == torch.float8_e4m3fn and w13_scale is not None and w2_scale is not None:
        inner = activate(_mx_linear(hidden_states, w13, w13_scale, mx_round_up).float(), spec)
        result = _mx_linear(inner.to(hidden_states.dtype), w2, w2_scale, mx_round_up).float() * opening
    else:  # the last layer is linear, so the gate may scale its input. The kernel does, before it rounds that
        inner = activate(_shared_linear(hidden_states.float(), w13, w13_scale), spec)
        result = _shared_linear(inner * opening, w2, w2_scale)
    return _deliver(result.to(hidden_states.dtype), ffn_res)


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
    weights, ids = select_experts(
        gate(hidden_states, gate_weight, router_logits_out),
        *(top_k, renormalize, topk_group, num_expert_group, e_score_bias, topk_weights, topk_ids),
        scoring_func=scoring_func,
        group_score=group_score,
        routed_scaling_factor=routed_scaling_factor,
        tid2eid=tid2eid,
        input_ids=input_ids,
    )
    if w13 is None or w2 is None:
        return weights, ids, None
    result = ffn_shared_expert_quant(
        *(hidden_states, w13, w13_scale, w2, w2_scale, ffn_res),
        shared_gate_weight=shared_gate_weight,
        mx_round_up=mx_round_up,
        **activation,
    )
    return weights, ids, result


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
    logits = gate(hidden_states, gate_weight)
    if w13 is None or w2 is None:
        return logits, None
    shared = w13, w13_scale, w2, w2_scale
    return logits, ffn_shared_expert_quant(
        hidden_states, *shared, shared_gate_weight=shared_gate_weight, mx_round_up=mx_round_up, **activation
    )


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
) -> tuple[Tensor, Tensor, Any]:
    ffn: list[Any] = [None] * 4
    if share_layer is not None:
        up, down = share_layer.gate_up_proj, share_layer.down_proj
        if up.weight.dtype == torch.int8:
            ffn = [up.weight, up.weight_scale.flatten(), down.weight, down.weight_scale.flatten()]
        elif up.weight.dtype == torch.float8_e4m3fn:
            ffn = [up.weight, up.weight_scale, down.weight, down.weight_scale]
        elif up.weight.shape[1] == down.weight.shape[0] == hidden_states.shape[1]:  # as torch.nn.Linear has them
            ffn = [up.weight.T, None, down.weight.T, None]
        else:
            ffn = [up.weight, None, down.weight, None]
        if getattr(share_layer, "expert_gate", None) is not None:
            keywords.setdefault("shared_gate_weight", share_layer.expert_gate.weight)
    routing = top_k, renormalize, topk_group, num_expert_group, e_score_correction_bias
    return moe_fusion(gate_layer.weight, hidden_states, *routing, *ffn, **keywords)


def fused_experts_with(quantize_fp8: Callable[[Tensor], tuple[Tensor, Tensor]]) -> Callable[..., Tensor]:
    """The reference of `fused_experts`, given how rows become fp8 values and their scales."""

    @takes_activation
    def fused_experts(
        hidden_states: Tensor,
        w13: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        *,
        w13_scale: Tensor | None = None,
        w2_scale: Tensor | None = None,
        w13_smooth_scale: Tensor | None = None,
        w2_smooth_scale: Tensor | None = None,
        expert_map: Tensor | None = None,
        expert_mask: Tensor | None = None,
        quantize_activations: bool = True,
        **activation: Any,
    ) -> Tensor:
        dtype = hidden_states.dtype
        spec = Activation.from_keywords(**activation)

        def linear(x: Tensor, w: Tensor, scale: Tensor | None, smooth: Tensor | None, expert: int) -> Tensor:
            if scale is None or not quantize_activations:
                product = _exact_matmul(x.to(dtype), w[expert])
            else:
                smoothed = x if smooth is None else x * smooth[expert]
                quantized, token_scale = _quantize(smoothed) if w.dtype == torch.int8 else quantize_fp8(smoothed)
                product = _exact_matmul(quantized, w[expert]) * token_scale
            return product if scale is None else product * scale[expert].float()

        if expert_mask is not None:
            expert_map = expert_mask.cumsum(0) * expert_mask - 1
        local = topk_ids if expert_map is None else torch.where(topk_ids < 0, -1, expert_map[topk_ids.long()])
        slots = hidden_states.new_zeros(*topk_ids.shape, hidden_states.shape[1], dtype=torch.float32)
        for expert in local[local >= 0].unique().tolist():
            token, slot = (local == expert).nonzero(as_tuple=True)
            inner = linear(hidden_states[token].float(), w13, w13_scale, w13_smooth_scale, expert)
            inner = activate(inner, spec)
            result = linear(inner, w2, w2_scale, w2_smooth_scale, expert)
            stored = result.to(dtype).float() if dtype == torch.bfloat16 else result  # fp16 could overflow here
            slots[token, slot] = stored * topk_weights[token, slot, None].float()
        return functools.reduce(torch.add, slots.unbind(1)).to(dtype)

    return fused_experts


fused_experts = fused_experts_with(_quantize_fp8)


@takes_activation
def moe_layer(
    hidden_states: Tensor,
    gate_weight: Tensor,
    w13: Tensor,
    w2: Tensor,
    top_k: int,
    renormalize: bool,
    *,
    shared_w13: Tensor | None = None,
    shared_w13_scale: Tensor | None = None,
    shared_w2: Tensor | None = None,
    shared_w2_scale: Tensor | None = None,
    shared_gate_weight: Tensor | None = None,
    mx_round_up: bool = False,
    topk_group: int | None = None,
    num_expert_group: int | None = None,
    e_score_correction_bias: Tensor | None = None,
    scoring_func: str = "sigmoid",
    group_score: str | None = None,
    routed_scaling_factor: float = 1.0,
    tid2eid: Tensor | None = None,
    input_ids: Tensor | None = None,
    w13_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    w13_smooth_scale: Tensor | None = None,
    w2_smooth_scale: Tensor | None = None,
    expert_map: Tensor | None = None,
    expert_mask: Tensor | None = None,
    quantize_activations: bool = True,
    **activation: Any,
) -> Tensor:
    routes = select_experts(
        gate(hidden_states, gate_weight),
        *(top_k, renormalize, topk_group, num_expert_group, e_score_correction_bias),
        scoring_func=scoring_func,
        group_score=group_score,
        routed_scaling_factor=routed_scaling_factor,
        tid2eid=tid2eid,
        input_ids=input_ids,
    )
    routed = fused_experts(
        *(hidden_states, w13, w2, *routes),
        w13_scale=w13_scale,
        w2_scale=w2_scale,
        w13_smooth_scale=w13_smooth_scale,
        w2_smooth_scale=w2_smooth_scale,
        expert_map=expert_map,
        expert_mask=expert_mask,
        quantize_activations=quantize_activations,
        **activation,
    )
    if shared_w13 is None or shared_w2 is None:
        return routed
    shared = shared_w13, shared_w13_scale, shared_w2, shared_w2_scale
    return routed + ffn_shared_expert_quant(
        hidden_states, *shared, shared_gate_weight=shared_gate_weight, mx_round_up=mx_round_up, **activation
    )


def grouped_matmul_finalize_routing(
    x: Tensor,
    w: Tensor,
    group_list: Tensor,
    *,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    offset: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    shared_input: Tensor | None = None,
    logit: Tensor | None = None,
    row_index: Tensor | None = None,
    shared_input_weight: float = 1.0,
    shared_input_offset: int = 0,
    output_bs: int = 0,
    group_list_type: int = 1,
) -> Tensor:
    def product(rows: Tensor, expert: int) -> Tensor:
        if w.dtype == torch.int8:
            return _exact_matmul(rows, w[expert]) * (1 if scale is None else scale[expert].float())
        assert scale is not None
        if w.dtype == torch.uint8:  # from `repack_int4`
            values = torch.cat([(w[expert] & 15).int() - 8, (w[expert] >> 4 ^ 8).int() - 8], 1)
            shifted, scales = rows.float(), scale[expert]
        else:
            nibbles = w[expert, :, :, None] >> torch.arange(0, 32, 4, device=w.device) & 15
            values = ((nibbles ^ 8) - 8).flatten(1)
            shifted, scales = rows.float() - 8, scale[expert].contiguous().view(torch.float32)[:, ::2]
        depth = len(values) // len(scales)
        result = _exact_matmul(shifted, values * scales.repeat_interleave(depth, 0).double())
        if offset is not None:
            result += _exact_matmul(rows, offset[expert].repeat_interleave(depth, 0))
        return result if bias is None else result + bias[expert]

    require_member("group_list_type", group_list_type, (0, 1))
    ends = (group_list.cumsum(0) if group_list_type == 1 else group_list).tolist()
    rows = torch.cat([product(x[begin:end], e) for e, (begin, end) in enumerate(itertools.pairwise([0, *ends]))])
    for factor in (logit, pertoken_scale):
        if factor is not None:
            rows = rows * factor[: len(rows), None]
    index = torch.arange(len(x), device=x.device) if row_index is None else row_index
    out = rows.new_zeros(output_bs or len(x), rows.shape[1]).index_add(0, index[: len(rows)], rows)
    if shared_input is not None:
        out[shared_input_offset : shared_input_offset + len(shared_input)] += shared_input_weight * shared_input.float()
    return out
