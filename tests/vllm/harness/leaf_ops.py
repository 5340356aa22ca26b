"""torch_npu's ops and vllm-ascend's compiled ones that stay stock, in plain torch. PyPTO is never stood in for."""

import torch

from support import stand_in
from support.stand_in import (
    by_expert,
    group_sizes,
    grouped_product,
    npu_grouped_matmul,
    npu_moe_init_routing_v2,
    npu_moe_token_permute,
    npu_moe_token_unpermute,
)


def npu_moe_gating_top_k(x, k, *, renorm=0, routed_scaling_factor=1.0, **options):
    weights, ids, scores = stand_in.npu_moe_gating_top_k(x, k, **options)
    if renorm:
        weights = weights / weights.sum(1, keepdim=True)
    return weights * routed_scaling_factor, ids, scores


def moe_gating_top_k(x, *, bias_opt, **options):
    return npu_moe_gating_top_k(x, bias=bias_opt, **options)


def moe_gating_top_k_hash(*, x, k, bias, input_ids, tid2eid, group_count, norm_type, routed_scaling_factor, **options):
    """sqrt(softplus) scores, which the op always renormalises. Image tokens have a bias of their own."""
    assert norm_type == 2 and group_count == 1
    if options.get("bias_vl") is not None:
        place = input_ids[:, None] - options["image_sentinel_lo"]
        bias = options["bias_vl"].where((place >= 0) & (place < options["image_sentinel_count"]), bias)
    scores = torch.nn.functional.softplus(x.float()).sqrt()
    ids = (scores + bias).topk(k).indices if tid2eid is None else tid2eid[input_ids].long()
    weights = scores.gather(1, ids)
    return (weights / weights.sum(1, keepdim=True) * routed_scaling_factor).to(x.dtype), ids.int(), scores


def _swiglu(x, alpha=1.0, limit=0.0, bias=0.0):
    """In vllm-ascend's own ops, a limit of 0 is none."""
    return stand_in.npu_clipped_swiglu(x, alpha=alpha, limit=limit or torch.inf, bias=bias, interleaved=False)


def npu_dequant_swiglu_quant(
    *, x, weight_scale, activation_scale, activate_left, quant_mode, clamp_limit, glu_alpha=1.0, glu_bias=0.0, **options
):
    assert activate_left and quant_mode == 1 and weight_scale.dtype == torch.float32
    if weight_scale.dim() == 2:  # a row for each expert
        used = weight_scale.repeat_interleave(options["group_index"], 0)
        weight_scale = torch.nn.functional.pad(used, (0, 0, 0, len(x) - len(used)))
    product = x * weight_scale * activation_scale[:, None]
    return stand_in.npu_dynamic_quant(_swiglu(product, alpha=glu_alpha, limit=clamp_limit, bias=glu_bias))


def dequant_situ_quant(*, x, weight_scale, activation_scale, beta, linear_beta, activate_left, quant_mode, **_):
    assert activate_left and quant_mode == "dynamic"
    gate, up = (x * weight_scale * activation_scale[:, None]).chunk(2, 1)
    up = linear_beta * (up / linear_beta).tanh() if linear_beta else up
    return stand_in.npu_dynamic_quant(beta * (gate / beta).tanh() * gate.sigmoid() * up)


def shared_expert_gate_add(shared, gate, routed):
    return (gate.float().sigmoid() * shared + routed).to(shared.dtype)


def grouped_matmul_swiglu_quant_v2(
    *, x, weight, weight_scale, x_scale, group_list, group_list_type, swiglu_limit, weight_assist_matrix=None, **_
):
    counts, bias = group_sizes(group_list, group_list_type), weight_assist_matrix and by_expert(weight_assist_matrix)
    product = grouped_product(x, by_expert(weight), counts, by_expert(weight_scale), x_scale, bias)
    return stand_in.npu_dynamic_quant(_swiglu(product, limit=swiglu_limit))


def grouped_matmul_swiglu_quant_weight_nz_tensor_list(*, bias=None, **arguments):
    assert bias is None
    return *grouped_matmul_swiglu_quant_v2(**arguments, group_list_type=0), None


def grouped_matmul_swiglu_quant_weight_nz(*, weight, weight_scale, **arguments):
    return grouped_matmul_swiglu_quant_weight_nz_tensor_list(weight=[weight], weight_scale=[weight_scale], **arguments)


def _from_all_ranks(tensor):
    parts = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(parts, tensor)
    return parts


def npu_moe_distribute_dispatch_v2(
    *, x, expert_ids, moe_expert_num, quant_mode, expert_token_nums_type, x_active_mask=None, **_
):
    """MC2: every rank's active tokens for this rank's experts, quantised if asked."""
    assert expert_ids.dtype == torch.int32
    if x_active_mask is not None:
        expert_ids = torch.where(x_active_mask[:, None], expert_ids, -1)
    rank, local = torch.distributed.get_rank(), moe_expert_num // torch.distributed.get_world_size()
    rows, places, counts, scale = npu_moe_init_routing_v2(
        torch.cat(_from_all_ranks(x)),
        torch.cat(_from_all_ranks(expert_ids)),
        active_expert_range=(rank * local, (rank + 1) * local),
        quant_mode={0: -1, 2: 1}[quant_mode],
        expert_num=moe_expert_num,
    )
    return rows, scale, places, counts if expert_token_nums_type else counts.cumsum(0), None, None, None


def npu_moe_distribute_combine_v2(*, expand_x, expert_scales, assist_info_for_combine, **_):
    places, parts = assist_info_for_combine, _from_all_ranks(expert_scales)
    weights = torch.cat(parts)
    sums = npu_moe_token_unpermute(expand_x.float(), places.abs(), weights.where((places >= 0).view_as(weights), 0))
    torch.distributed.all_reduce(sums)
    return sums.split([len(part) for part in parts])[torch.distributed.get_rank()].to(expand_x.dtype)


def dispatch_ffn_combine(
    *, x, weight1, weight2, expert_idx, scale1, scale2, probs, swiglu_limit, x_active_mask, out, expert_token_nums, **_
):
    """Fused MC2: the exchange, both matmuls and the way back as one op."""
    rows, scale, places, counts, *_ = npu_moe_distribute_dispatch_v2(
        x=x,
        expert_ids=expert_idx,
        moe_expert_num=len(expert_token_nums) * torch.distributed.get_world_size(),
        quant_mode=2,
        expert_token_nums_type=1,
        x_active_mask=x_active_mask,
    )
    groups = {"group_list": counts, "group_list_type": 1}
    rows, scale = grouped_matmul_swiglu_quant_v2(
        x=rows, weight=weight1, weight_scale=scale1, x_scale=scale, swiglu_limit=swiglu_limit, **groups
    )
    (rows,) = npu_grouped_matmul(
        x=[rows], weight=weight2, scale=scale2, per_token_scale=[scale], output_dtype=x.dtype, **groups
    )
    out.copy_(npu_moe_distribute_combine_v2(expand_x=rows, expert_scales=probs, assist_info_for_combine=places))
    expert_token_nums.copy_(counts)


TORCH_NPU = (
    npu_grouped_matmul,
    npu_moe_distribute_combine_v2,
    npu_moe_distribute_dispatch_v2,
    npu_moe_gating_top_k,
    npu_moe_init_routing_v2,
    npu_moe_token_permute,
    npu_moe_token_unpermute,
)
VLLM_ASCEND = (
    dequant_situ_quant,
    dispatch_ffn_combine,
    grouped_matmul_swiglu_quant_v2,
    grouped_matmul_swiglu_quant_weight_nz,
    grouped_matmul_swiglu_quant_weight_nz_tensor_list,
    moe_gating_top_k,
    moe_gating_top_k_hash,
    npu_dequant_swiglu_quant,
)
