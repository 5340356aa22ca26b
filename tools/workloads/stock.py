"""Each op as the sequence of stock ops that vLLM-Ascend launches: the golden and the rival on a device.

A rival is timed as vLLM-Ascend runs it, with that package's own kernels where it is installed. A golden is `exact`: it
uses only torch_npu, and departs from the rival where that computes something other than what the arguments ask for.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pypto_moe import reference
from pypto_moe.interfaces.runtime import npu
from pypto_moe.kernels.specs import ACTIVATION_NUMBERS, Activation
from pypto_moe.tools.workloads import stock_limits, vllm_kernels
from pypto_moe.tools.workloads.vllm_kernels import Kernel

Arguments = dict[str, Any]
NO_LIMIT = torch.finfo(torch.float32).max
NORM_TYPES = {"softmax": 0, "sigmoid": 1, "sqrtsoftplus": 2}


def gate(hidden_states: Tensor, gate_weight: Tensor, **_: Any) -> Tensor:
    if gate_weight.dtype == hidden_states.dtype != torch.float32:
        return torch.mm(hidden_states, gate_weight.T, out_dtype=torch.float32)
    return torch.nn.functional.linear(hidden_states.float(), gate_weight.float())


def why_no_top_k(experts: int, options: Arguments, exact: bool = True) -> str | None:
    """Why plain torch takes the place of torch_npu's op. vLLM-Ascend lets the op renormalise even if not asked to."""
    if options["scoring_func"] == "sqrtsoftplus":
        return "torch_npu has no top-k for sqrtsoftplus scores"
    if options.get("tid2eid") is not None:
        return "torch_npu has no routing by token id"
    if exact and options["scoring_func"] == "sigmoid" and not options["renormalize"]:
        return "torch_npu's top-k always renormalises sigmoid scores"
    return stock_limits.why_no_top_k(experts, options["num_expert_group"])


def _top_k_kernel(experts: int, options: Arguments) -> Kernel | None:
    is_hashed = options.get("tid2eid") is not None
    return vllm_kernels.for_top_k(experts, options["num_expert_group"], options["scoring_func"], is_hashed)


def select_experts(
    router_logits: Tensor, e_score_correction_bias: Tensor | None, exact: bool, **options: Any
) -> tuple[Tensor, Tensor]:
    bias, factor, experts = e_score_correction_bias, options["routed_scaling_factor"], router_logits.shape[1]
    if not exact and (kernel := vllm_kernels.find(_top_k_kernel(experts, options))):
        top_k = functools.partial(kernel, input_ids=options.get("input_ids"), tid2eid=options.get("tid2eid"))
    elif why_no_top_k(experts, options, exact):
        return reference.select_experts(router_logits, e_score_correction_bias=bias, **options)
    else:
        top_k = npu.backend().npu_moe_gating_top_k
    weights, ids, _ = top_k(
        router_logits,
        options["top_k"],
        bias=None if bias is None else bias.to(router_logits.dtype),
        k_group=options["topk_group"],
        group_count=options["num_expert_group"],
        group_select_mode=int(not exact or options["group_score"] == "top2_sum"),  # vLLM-Ascend always sums the top 2
        norm_type=NORM_TYPES[options["scoring_func"]],
        routed_scaling_factor=factor,
    )
    if exact and options["renormalize"] and options["scoring_func"] == "softmax":  # newer ops do this in one launch
        weights = weights * (factor / weights.sum(dim=-1, keepdim=True))
    return weights, ids


def _activation(options: Arguments) -> Activation:
    return Activation.from_keywords(
        **{key: options[key] for key in ("activation", *ACTIVATION_NUMBERS) if key in options}
    )


def _activate(x: Tensor, activation: Activation, exact: bool) -> Tensor:
    if activation == Activation():
        return npu.backend().npu_swiglu(x)
    if activation.name == "gelu":
        return torch.nn.functional.gelu(x)
    if activation.name != "swiglu" or (exact and npu.chip().is_950):
        return reference.activate(x.float(), activation).to(x.dtype)
    limit, alpha, beta = activation.swiglu_limit, activation.swiglu_alpha, activation.swiglu_beta
    if not npu.chip().is_950:
        return npu.backend().npu_clipped_swiglu(x, limit=limit or NO_LIMIT, alpha=alpha, bias=beta, interleaved=False)
    gate, up = x.chunk(2, dim=-1)  # a 950 lacks that op, so vLLM-Ascend uses plain torch there, in 16 bits
    if limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return gate * torch.sigmoid(alpha * gate) * (up + beta)


def _fused_activation(
    activation: Activation, intermediate: int, kernel: Callable[..., Any] | None
) -> Callable[..., tuple[Tensor, Tensor]] | None:
    """The op that dequantises an int32 product, activates it and quantises it again. `kernel` is vLLM-Ascend's."""
    if kernel and activation.name == "situ":
        return functools.partial(kernel, beta=activation.situ_beta, linear_beta=activation.situ_linear_beta or 0.0)
    if kernel:
        numbers = {"glu_alpha": activation.swiglu_alpha, "glu_bias": activation.swiglu_beta}
        limit = activation.swiglu_limit or 0.0
        return functools.partial(kernel, quant_mode=1, swiglu_mode=1, clamp_limit=limit, **numbers)
    if activation == Activation() and stock_limits.has_fused_swiglu(intermediate):
        return functools.partial(npu.backend().npu_dequant_swiglu_quant, activate_left=True, quant_mode=1)
    return None


def _scale_for(scale: Tensor, dtype: torch.dtype) -> Tensor:
    return scale if dtype == torch.bfloat16 else scale.float()  # a 16-bit scale must be bf16, and gives bf16


def _mx_linear(x: Tensor, x_scale: Tensor, w: Tensor, w_scale: Tensor, dtype: torch.dtype) -> Tensor:
    ops = npu.backend()
    types = dict.fromkeys(("scale_dtype", "pertoken_scale_dtype"), ops.float8_e8m0fnu)
    return ops.npu_quant_matmul(
        x, w, w_scale, pertoken_scale=x_scale, output_dtype=dtype, group_sizes=[1, 1, 32], **types
    )


def ffn_shared_expert_quant(
    hidden_states: Tensor,
    w13: Tensor,
    w13_scale: Tensor | None,
    w2: Tensor,
    w2_scale: Tensor | None,
    exact: bool,
    shared_gate_weight: Tensor | None = None,
    **options: Any,
) -> Tensor:
    ops, dtype, activation = npu.backend(), hidden_states.dtype, _activation(options)
    kernel = None if exact else vllm_kernels.find(vllm_kernels.for_shared_expert(activation, w2))
    if w13_scale is None or w2_scale is None:
        result = _activate(hidden_states @ w13, activation, exact) @ w2
    elif w2.dtype == torch.float8_e4m3fn:
        algorithm = int(options.get("mx_round_up", False))
        quantize = functools.partial(ops.npu_dynamic_mx_quant, dst_type=w2.dtype, scale_alg=algorithm)
        x, scale = quantize(hidden_states)
        product = _mx_linear(x, scale, w13, w13_scale, dtype)
        if kernel:
            limit = activation.swiglu_limit or 0.0
            x, scale, _ = kernel(product, None, None, dst_type=w2.dtype, quant_mode=2, clamp_value=limit)
        else:
            x, scale = quantize(_activate(product, activation, exact))
        result = _mx_linear(x, scale, w2, w2_scale, dtype)
    else:
        x, scale = ops.npu_dynamic_quant(hidden_states)
        if fused := _fused_activation(activation, len(w2), kernel):
            product = ops.npu_quant_matmul(x, w13, w13_scale.float(), output_dtype=torch.int32)
            x, scale = fused(product, weight_scale=w13_scale.float(), activation_scale=scale)
        else:
            product = ops.npu_quant_matmul(x, w13, w13_scale.float(), pertoken_scale=scale, output_dtype=dtype)
            x, scale = ops.npu_dynamic_quant(_activate(product, activation, exact))
        result = ops.npu_quant_matmul(x, w2, _scale_for(w2_scale, dtype), pertoken_scale=scale, output_dtype=dtype)
    if shared_gate_weight is None:
        return result
    return torch.sigmoid(torch.nn.functional.linear(hidden_states, shared_gate_weight.to(dtype))) * result


def logits_and_shared(**arguments: Any) -> tuple[Tensor, Tensor | None]:
    return gate(**arguments), None if arguments["w2"] is None else ffn_shared_expert_quant(**arguments)


def moe_fusion(e_score_bias: Tensor | None, **arguments: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    logits, shared = logits_and_shared(**arguments)
    names = ("top_k", "renormalize", "topk_group", "num_expert_group", "scoring_func", "group_score")
    routing = {name: arguments.get(name) for name in (*names, "routed_scaling_factor", "tid2eid", "input_ids")}
    return *select_experts(logits, e_score_bias, arguments["exact"], **routing), shared


def grouped_matmul_finalize_routing(x: Tensor, w: Tensor, group_list: Tensor, exact: bool, **keywords: Any) -> Tensor:
    if w.dtype == torch.int8 and npu.storage_format(w) != npu.FORMAT_NZ:  # it takes int8 weights only as NZ
        w = npu.nz_copy(w)
    return npu.backend().npu_grouped_matmul_finalize_routing(x, w, group_list, **keywords)


def fused_experts(
    hidden_states: Tensor,
    w13: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    expert_map: Tensor | None,
    exact: bool,
    w13_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """Sort, two grouped matmuls and combine, in W8A8 or 16 bits. The local experts must be the first ones."""
    ops, dtype, activation = npu.backend(), hidden_states.dtype, _activation(options)
    if expert_map is not None:
        topk_weights = topk_weights * (expert_map[topk_ids] != -1)
    x, places, counts, scale = ops.npu_moe_init_routing_v2(
        hidden_states,
        topk_ids,
        active_num=topk_ids.numel(),
        expert_num=len(w2 if expert_map is None else expert_map),
        expert_tokens_num_type=1,
        expert_tokens_num_flag=True,
        active_expert_range=[0, len(w2)],
        quant_mode=-1 if w2_scale is None else 1,
    )

    def matmul(x: Tensor, w: Tensor, **more: Any) -> Tensor:
        groups = {"group_list": counts, "group_list_type": 1, "group_type": 0, "split_item": 2}
        return ops.npu_grouped_matmul([x], [w], **groups, **more)[0]

    def scaled(x: Tensor, x_scale: Tensor, w: Tensor, w_scale: Tensor) -> Tensor:
        return matmul(x, w, scale=[_scale_for(w_scale, dtype)], per_token_scale=[x_scale], output_dtype=dtype)

    wanted = None if exact else vllm_kernels.for_routed_experts(activation, w13)
    kernel = vllm_kernels.find(wanted)
    if w13_scale is None or w2_scale is None:
        rows = matmul(_activate(matmul(x, w13), activation, exact), w2)
    else:
        if kernel and wanted and wanted.name == vllm_kernels.GROUPED_SWIGLU:
            limit = activation.swiglu_limit or 0.0
            x, scale, _ = kernel(x, w13, w13_scale, scale, counts.cumsum(0), swiglu_limit=limit)
        elif fused := _fused_activation(activation, w2.shape[1], kernel):
            product = matmul(x, w13, output_dtype=torch.int32)
            x, scale = fused(product, weight_scale=w13_scale.float(), activation_scale=scale, group_index=counts)
        else:
            x, scale = ops.npu_dynamic_quant(_activate(scaled(x, scale, w13, w13_scale), activation, exact))
        rows = scaled(x, scale, w2, w2_scale)
    if exact or not npu.chip().is_950:  # a 950 takes the -1 of a slot that has no local expert
        places = places.abs()
    return ops.npu_moe_token_unpermute(rows, places, topk_weights.to(dtype))


def moe_layer(e_score_correction_bias: Tensor | None, **arguments: Any) -> Tensor:
    shared = {name: arguments[f"shared_{name}"] for name in ("w13", "w13_scale", "w2", "w2_scale")}
    weights, ids, result = moe_fusion(e_score_correction_bias, **arguments | shared)
    routed = fused_experts(topk_weights=weights, topk_ids=ids, **arguments)
    return routed if result is None else routed + result


SEQUENCES: dict[str, Callable[..., Any]] = {
    sequence.__name__: sequence
    for sequence in (
        *(gate, select_experts, ffn_shared_expert_quant, moe_fusion, logits_and_shared),
        *(fused_experts, moe_layer, grouped_matmul_finalize_routing),
    )
}


def golden(op: str, arguments: Arguments) -> Any:
    """For a workload with no `why_no_golden`."""
    try:
        return SEQUENCES[op](**arguments, exact=True)
    except RuntimeError as error:
        raise RuntimeError(f"torch_npu should take this {op} call, and failed: {error}") from error


def faster_kernels(arguments: Arguments) -> list[Kernel]:
    """Those of vLLM-Ascend's own kernels that the sequence for these arguments asks for, installed or not."""
    w13, w2, activation = arguments.get("w13"), arguments.get("w2"), _activation(arguments)
    is_routed, kernels = w13 is not None and w13.dim() == 3, []
    if (shared := arguments.get("shared_w2") if is_routed else w2) is not None:
        kernels.append(vllm_kernels.for_shared_expert(activation, shared))
    if "scoring_func" in arguments:
        experts = len(arguments["gate_weight"]) if "gate_weight" in arguments else arguments["router_logits"].shape[1]
        kernels.append(_top_k_kernel(experts, arguments))
    if is_routed:
        kernels.append(vllm_kernels.for_routed_experts(activation, arguments["w13"]))
    return [kernel for kernel in kernels if kernel]
