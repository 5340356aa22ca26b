"""Stands in for torch_npu and for vllm-ascend's compiled ops, in plain torch. PyPTO is never stood in for."""

import contextlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import torch

from support import stand_in


def moe_gating_top_k(x, *, bias_opt, renorm, routed_scaling_factor, **options):
    weights, ids, scores = stand_in.npu_moe_gating_top_k(x, bias=bias_opt, **options)
    if renorm:
        weights = weights / weights.sum(1, keepdim=True)
    return weights * routed_scaling_factor, ids, scores


def npu_moe_token_permute(tokens, indices, num_out_tokens=None):
    """Each slot's token, sorted by expert, and the row that each slot went to."""
    order = indices.flatten().argsort(stable=True)
    return tokens[order // indices[0].numel()], order.argsort().int()


def npu_moe_token_unpermute(permuted_tokens, sorted_indices, probs=None, restore_shape=None):
    rows = permuted_tokens[sorted_indices.long()]
    if probs is None:
        return rows
    return (rows.float().unflatten(0, probs.shape) * probs[..., None]).sum(1).to(rows.dtype)


def npu_moe_init_routing_custom(x, ids, *, scale, active_expert_range, quant_mode, expert_num, **_):
    first, end = active_expert_range
    if quant_mode == 1:
        x, scale = stand_in.npu_dynamic_quant(x)
    local = (ids >= first) & (ids < end)
    keys = torch.where(local, ids, expert_num)
    rows, places = npu_moe_token_permute(x, keys)
    counts = ids[local].bincount(minlength=end)[first:]
    return rows, torch.where(local.flatten(), places, -1), counts, npu_moe_token_permute(scale, keys)[0]


def _grouped_product(x, weight, weight_scale, x_scale, counts):
    experts = torch.repeat_interleave(counts)
    used = len(experts)
    out = torch.zeros(len(x), weight.shape[-1])
    out[:used] = (x[:used, None].float() @ weight[experts].float())[:, 0] * weight_scale[experts] * x_scale[:used, None]
    return out


def grouped_matmul_swiglu_quant_weight_nz(*, x, weight, weight_scale, x_scale, group_list, bias, swiglu_limit):
    assert bias is None and not swiglu_limit
    counts = group_list.diff(prepend=group_list.new_zeros(1))
    product = _grouped_product(x, weight, weight_scale, x_scale, counts)
    return *stand_in.npu_dynamic_quant(stand_in.npu_swiglu(product)), None


def npu_grouped_matmul(*, x, weight, scale, per_token_scale, group_list, group_list_type, output_dtype, **_):
    counts = group_list if group_list_type == 1 else group_list.diff(prepend=group_list.new_zeros(1))
    return [_grouped_product(x[0], weight[0], scale[0], per_token_scale[0], counts).to(output_dtype)]


def _from_all_ranks(tensor):
    parts = [torch.empty_like(tensor) for _ in range(torch.distributed.get_world_size())]
    torch.distributed.all_gather(parts, tensor.contiguous())
    return torch.cat(parts)


def npu_moe_distribute_dispatch_v2(
    *, x, expert_ids, moe_expert_num, ep_world_size, ep_rank_id, quant_mode, expert_token_nums_type, x_active_mask, **_
):
    """MC2: every rank's active tokens for this rank's experts, quantised."""
    assert quant_mode == 2 and expert_ids.dtype == torch.int32 and len(x_active_mask) == len(x)
    local = moe_expert_num // ep_world_size
    rows, places, counts, scale = npu_moe_init_routing_custom(
        _from_all_ranks(x),
        _from_all_ranks(torch.where(x_active_mask[:, None], expert_ids, -1)),
        scale=None,
        active_expert_range=(ep_rank_id * local, (ep_rank_id + 1) * local),
        quant_mode=1,
        expert_num=moe_expert_num,
    )
    return rows, scale, places, counts if expert_token_nums_type else counts.cumsum(0), None, None, None


def npu_moe_distribute_combine_v2(*, expand_x, expert_scales, assist_info_for_combine, ep_world_size, ep_rank_id, **_):
    places, weights = assist_info_for_combine, _from_all_ranks(expert_scales)
    sums = npu_moe_token_unpermute(expand_x.float(), places.abs(), weights * (places >= 0).view_as(weights))
    torch.distributed.all_reduce(sums)
    return sums.chunk(ep_world_size)[ep_rank_id].to(expand_x.dtype)


class Stream:
    """CPU ops finish in order, so there is nothing to wait for."""

    def record_event(self):
        return object()

    def wait_event(self, event):
        pass

    def wait_stream(self, stream):
        pass


def _module(name, **members):
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(members, __spec__=ModuleSpec(name, None))
    return module


def install():
    torch.Tensor.npu = torch.Tensor.cpu
    torch.npu = SimpleNamespace(
        Event=object,
        ExternalEvent=object,
        NPUGraph=stand_in.Graph,
        Stream=Stream,
        config=SimpleNamespace(),
        current_device=lambda: "cpu",
        current_stream=Stream,
        empty_cache=lambda: None,
        get_soc_version=lambda: 220,
        is_available=lambda: False,
        memory=SimpleNamespace(NPUPluggableAllocator=object),
        stream=lambda stream: contextlib.nullcontext(),
    )
    _module(
        "torch_npu",
        _C=SimpleNamespace(_NPUTaskGroupHandle=object),
        npu=torch.npu,
        npu_fusion_attention=None,
        npu_grouped_matmul=npu_grouped_matmul,
        npu_moe_distribute_combine_v2=npu_moe_distribute_combine_v2,
        npu_moe_distribute_dispatch_v2=npu_moe_distribute_dispatch_v2,
        npu_moe_token_permute=npu_moe_token_permute,
        npu_moe_token_unpermute=npu_moe_token_unpermute,
        **{name: getattr(torch.ops.npu_stand_in, name) for name in (s.partition("(")[0] for s in stand_in.SCHEMAS)},
    )
    _module("torch_npu.op_plugin.atb._atb_ops", _register_atb_extensions=lambda: None)
    _module("torch_npu.profiler", dynamic_profile=None)
    _module("acl.rt", memcpy=None)
    _module("vllm_ascend.worker.model_runner_v1", NPUModelRunner=None)  # see server.Runner
    for op in (
        moe_gating_top_k,
        npu_moe_init_routing_custom,
        grouped_matmul_swiglu_quant_weight_nz,
        stand_in.npu_dequant_swiglu_quant,
    ):
        setattr(torch.ops._C_ascend, op.__name__, op)
