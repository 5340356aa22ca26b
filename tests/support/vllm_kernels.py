"""Stands in for vLLM-Ascend's compiled kernels. Each has its real schema, so torch rejects a call that it would."""

import torch

from pypto_moe.tools.workloads import vllm_kernels
from support import stand_in

# As in vllm_ascend_C of 0.23. The last is new in 0.30. tests/vllm/test_rival_kernels.py compares them with it.
SCHEMAS = """
moe_gating_top_k_hash(Tensor x, int k, Tensor? bias=None, Tensor? input_ids=None, Tensor? tid2eid=None, int k_group=1, \
int group_count=1, float routed_scaling_factor=1.0, float eps=1e-20, int group_select_mode=0, int renorm=0, \
int norm_type=0, bool out_flag=False) -> (Tensor y, Tensor expert_idx, Tensor out)
npu_dequant_swiglu_quant(Tensor x, *, Tensor? weight_scale=None, Tensor? activation_scale=None, Tensor? bias=None, \
Tensor? quant_scale=None, Tensor? quant_offset=None, Tensor? group_index=None, bool activate_left=True, \
int quant_mode=0, int swiglu_mode=0, float clamp_limit=0.0, float glu_alpha=1.0, float glu_bias=0.0) \
-> (Tensor y, Tensor scale)
grouped_matmul_swiglu_quant_weight_nz(Tensor x, Tensor weight, Tensor weight_scale, Tensor x_scale, Tensor group_list, \
*, Tensor? bias=None, Tensor? offset=None, float swiglu_limit=0.0) \
-> (Tensor output, Tensor output_scale, Tensor output_offset)
npu_swiglu_group_quant(Tensor x, Tensor? topk_weight, Tensor? group_index, ScalarType dst_type=39, int quant_mode=1, \
int group_size=128, bool round_scale=False, bool ue8m0_scale=False, bool output_origin=False, int group_list_type=0, \
float clamp_value=0.0) -> (Tensor y, Tensor scale, Tensor y_origin)
dequant_situ_quant(Tensor x, *, Tensor? weight_scale=None, Tensor? activation_scale=None, Tensor? bias=None, \
Tensor? quant_scale=None, Tensor? quant_offset=None, Tensor? group_index=None, float beta=4.0, float linear_beta=25.0, \
bool activate_left=True, str quant_mode="dynamic") -> (Tensor y, Tensor scale)
""".strip().splitlines()


def _require(condition, message):
    if not condition:
        raise RuntimeError(message)


def _swiglu(x, limit, alpha=1.0, bias=0.0):
    """A limit of 0 stands for none."""
    return stand_in.npu_clipped_swiglu(x, alpha=alpha, limit=limit or torch.inf, bias=bias, interleaved=False)


def _dequantized(x, weight_scale, activation_scale, group_index):
    _require((x.dtype, weight_scale.dtype) == (torch.int32, torch.float32), "x must be int32, and its scale fp32")
    if group_index is not None:
        weight_scale = weight_scale[torch.repeat_interleave(group_index)]
        weight_scale = torch.nn.functional.pad(weight_scale, (0, 0, 0, len(x) - len(weight_scale)))
    return x * weight_scale * activation_scale[:, None]


def moe_gating_top_k_hash(
    x, k, bias=None, input_ids=None, tid2eid=None, k_group=1, group_count=1, factor=1.0, eps=1e-20, mode=0, renorm=0,
    norm_type=0, out_flag=False,
):  # fmt: skip
    _require(bias is None or bias.dtype == x.dtype, "bias must have the type of x")
    _require(x.shape[1] // group_count > 2, "a group must have more than 2 experts")
    scores = (x.softmax(-1), x.sigmoid(), torch.nn.functional.softplus(x).sqrt())[norm_type]
    if tid2eid is None:
        groups = (scores if bias is None else scores + bias).unflatten(1, (group_count, -1))
        rank = groups.topk(1 + mode).values.sum(-1).argsort(descending=True).argsort()
        ids = groups.masked_fill(rank[..., None] >= k_group, -torch.inf).flatten(1).topk(k).indices
    else:
        ids = tid2eid[input_ids].long()
    weights = scores.gather(1, ids)
    if norm_type or renorm:
        weights = weights / (weights.sum(1, keepdim=True) + eps)
    return weights * factor, ids.int(), scores


def npu_dequant_swiglu_quant(
    x, *, weight_scale, activation_scale, group_index=None, quant_mode=0, swiglu_mode=0, clamp_limit=0.0, glu_alpha=1.0,
    glu_bias=0.0,
):  # fmt: skip
    step = 64 if group_index is None else 128
    _require(quant_mode == 1 and x.shape[1] >= 128 and x.shape[1] % step == 0, f"x needs 128 + n * {step} columns")
    numbers = (clamp_limit, glu_alpha, glu_bias) if swiglu_mode else (0,)
    return stand_in.npu_dynamic_quant(_swiglu(_dequantized(x, weight_scale, activation_scale, group_index), *numbers))


def grouped_matmul_swiglu_quant_weight_nz(x, weight, weight_scale, x_scale, group_list, *, swiglu_limit=0.0):
    _require(weight.shape[2] <= 10240 and weight.shape[2] % 32 == 0, "n must be a multiple of 32, up to 10240")
    product = stand_in.grouped_product(x, weight, stand_in.group_sizes(group_list, 0), weight_scale, x_scale)
    return *stand_in.npu_dynamic_quant(_swiglu(product, swiglu_limit)), torch.empty(0)


def npu_swiglu_group_quant(x, topk_weight, group_index, dst_type=None, quant_mode=1, *rest):
    _require(quant_mode == 2 and dst_type == torch.float8_e4m3fn, "only MXFP8 is stood in for")
    _require(x.itemsize == 2 and x.shape[1] % 128 == 0, "x must be 16-bit, with a multiple of 128 columns")
    inner = _swiglu(x, rest[5] if len(rest) > 5 else 0)
    return *stand_in.npu_dynamic_mx_quant(inner, dst_type=stand_in.E4M3), torch.empty(0)


def dequant_situ_quant(x, *, weight_scale, activation_scale, beta=4.0, linear_beta=25.0):
    gate, up = _dequantized(x, weight_scale, activation_scale, None).chunk(2, -1)
    up = (up / linear_beta).tanh() * linear_beta if linear_beta else up
    return stand_in.npu_dynamic_quant((gate / beta).tanh() * beta * gate.sigmoid() * up)


_library = torch.library.Library("vllm_ascend_stand_in", "DEF")
for _schema in SCHEMAS:
    _name = _library.define(_schema)
    _library.impl(_name, globals()[_name], "CompositeExplicitAutograd")


def install(monkeypatch):
    monkeypatch.setattr(vllm_kernels, "library", lambda: torch.ops.vllm_ascend_stand_in)
