"""torch_npu's ops and vllm-ascend's compiled ones that stay stock, in plain torch. PyPTO is never stood in for."""

import torch

from support import stand_in


def npu_moe_gating_top_k(x, k, *, renorm=0, routed_scaling_factor=1.0, **options):
    weights, ids, scores = stand_in.npu_moe_gating_top_k(x, k, **options)
    if renorm:
        weights = weights / weights.sum(1, keepdim=True)
    return weights * routed_scaling_factor, ids, scores


def moe_gating_top_k(x, *, bias_opt, **options):
    return npu_moe_gating_top_k(x, bias=bias_opt, **options)


def moe_gating_top_k_hash(*, x, k, bias, input_ids, tid2eid, group_count, norm_type, routed_scaling_factor, **_):
    """sqrt(softplus) scores, which the op always renormalises."""
    assert norm_type == 2 and group_count == 1
    scores = torch.nn.functional.softplus(x.float()).sqrt()
    ids = (scores + bias).topk(k).indices if tid2eid is None else tid2eid[input_ids].long()
    weights = scores.gather(1, ids)
    return (weights / weights.sum(1, keepdim=True) * routed_scaling_factor).to(x.dtype), ids.int(), scores


def npu_clipped_swiglu(x, *, interleaved=False, alpha=1.0, limit=0.0, bias=0.0):
    assert not interleaved
    gate, up = x.float().chunk(2, -1)
    if limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return (gate * torch.sigmoid(alpha * gate) * (up + bias)).to(x.dtype)


def npu_dequant_swiglu_quant(
    *, x, weight_scale, activation_scale, activate_left, quant_mode, clamp_limit, glu_alpha=1.0, glu_bias=0.0, **_
):
    assert activate_left and quant_mode == 1 and weight_scale.dtype == torch.float32
    product = x * weight_scale * activation_scale[:, None]
    return stand_in.npu_dynamic_quant(npu_clipped_swiglu(product, alpha=glu_alpha, limit=clamp_limit, bias=glu_bias))


def shared_expert_gate_add(shared, gate, routed):
    return (gate.float().sigmoid() * shared + routed).to(shared.dtype)


def npu_moe_token_permute(tokens, indices, num_out_tokens=None):
    """Each slot's token, sorted by expert, and the row that each slot went to."""
    order = indices.flatten().argsort(stable=True)
    return tokens[order // indices[0].numel()], order.argsort().int()


def npu_moe_token_unpermute(permuted_tokens, sorted_indices, probs=None, restore_shape=None):
    rows = permuted_tokens[sorted_indices.long()]
    if probs is None:
        return rows
    weighted = rows.float().unflatten(0, probs.shape) * probs[..., None]
    return weighted.where(probs[..., None] != 0, 0).sum(1).to(rows.dtype)


def npu_moe_init_routing_v2(x, ids, *, scale=None, active_expert_range, quant_mode=-1, expert_num, **_):
    first, end = active_expert_range
    if quant_mode == 1:
        x, scale = stand_in.npu_dynamic_quant(x)
    local = (ids >= first) & (ids < end)
    keys = torch.where(local, ids, expert_num)
    rows, places = npu_moe_token_permute(x, keys)
    counts = ids[local].bincount(minlength=end)[first:]
    scales = None if scale is None else npu_moe_token_permute(scale, keys)[0]
    return rows, torch.where(local.flatten(), places, -1), counts, scales


def _by_expert(tensors):
    """One tensor for all experts, or with balancing a list of one for each."""
    return torch.stack(tensors) if len(tensors) > 1 else tensors[0]


def _counts(group_list, group_list_type):
    return group_list if group_list_type == 1 else group_list.diff(prepend=group_list.new_zeros(1))


def _grouped_product(x, weight, counts, weight_scale=None, x_scale=None, bias=None):
    experts, x = torch.repeat_interleave(counts), x.float()
    if weight.dtype == torch.int32:  # eight signed nibbles, lowest first. The op takes 8 from x, and `bias` undoes it
        weight, x = ((weight[..., None] << torch.arange(28, -1, -4, dtype=torch.int32)) >> 28).flatten(-2), x - 8
    product = (x[: len(experts), None] @ weight[experts].float())[:, 0]
    if weight_scale is not None:
        if weight_scale.dtype == torch.int64:  # fp32 bits in the low half
            weight_scale = weight_scale.int().view(torch.float32)
        product = product * weight_scale.reshape(len(weight), -1)[experts]
        product = (product if bias is None else product + bias[experts]) * x_scale[: len(experts), None]
    return torch.nn.functional.pad(product, (0, 0, 0, len(x) - len(experts)))


def grouped_matmul_swiglu_quant_v2(
    *, x, weight, weight_scale, x_scale, group_list, group_list_type, swiglu_limit, weight_assist_matrix=None, **_
):
    counts, bias = _counts(group_list, group_list_type), weight_assist_matrix and _by_expert(weight_assist_matrix)
    product = _grouped_product(x, _by_expert(weight), counts, _by_expert(weight_scale), x_scale, bias)
    return stand_in.npu_dynamic_quant(npu_clipped_swiglu(product, limit=swiglu_limit))


def grouped_matmul_swiglu_quant_weight_nz_tensor_list(*, bias=None, **arguments):
    assert bias is None
    return *grouped_matmul_swiglu_quant_v2(**arguments, group_list_type=0), None


def grouped_matmul_swiglu_quant_weight_nz(*, weight, weight_scale, **arguments):
    return grouped_matmul_swiglu_quant_weight_nz_tensor_list(weight=[weight], weight_scale=[weight_scale], **arguments)


def npu_grouped_matmul(
    *, x, weight, group_list, group_list_type, scale=None, per_token_scale=None, bias=None, output_dtype=None, **_
):
    factors = (tensors and _by_expert(tensors) for tensors in (scale, per_token_scale, bias))
    product = _grouped_product(x[0], _by_expert(weight), _counts(group_list, group_list_type), *factors)
    return [product.to(output_dtype or x[0].dtype)]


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
    npu_clipped_swiglu,
    npu_grouped_matmul,
    npu_moe_distribute_combine_v2,
    npu_moe_distribute_dispatch_v2,
    npu_moe_gating_top_k,
    npu_moe_init_routing_v2,
    npu_moe_token_permute,
    npu_moe_token_unpermute,
)
VLLM_ASCEND = (
    dispatch_ffn_combine,
    grouped_matmul_swiglu_quant_v2,
    grouped_matmul_swiglu_quant_weight_nz,
    grouped_matmul_swiglu_quant_weight_nz_tensor_list,
    moe_gating_top_k,
    moe_gating_top_k_hash,
    npu_dequant_swiglu_quant,
)
