"""Each op as the sequence of `torch_npu` ops that vLLM-Ascend launches: the golden and the rival on a device.

A rival is timed as vLLM-Ascend runs it. A golden is `exact`: it departs from that where the stock ops would compute
something other than what the arguments ask for.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pypto_moe import reference
from pypto_moe.interfaces.runtime import npu
from pypto_moe.kernels.chips import ASCEND_910
from pypto_moe.kernels.specs import ACTIVATION_NUMBERS, Activation

Arguments = dict[str, Any]
NO_LIMIT = torch.finfo(torch.float32).max


def gate(hidden_states: Tensor, gate_weight: Tensor, **_: Any) -> Tensor:
    if gate_weight.dtype == hidden_states.dtype != torch.float32:
        return torch.mm(hidden_states, gate_weight.T, out_dtype=torch.float32)
    return torch.nn.functional.linear(hidden_states.float(), gate_weight.float())


def _has_top_k(options: Arguments) -> bool:
    """The op always renormalises sigmoid scores."""
    is_known = options["scoring_func"] == "softmax" or (options["scoring_func"] == "sigmoid" and options["renormalize"])
    return is_known and options.get("tid2eid") is None


def select_experts(
    router_logits: Tensor, e_score_correction_bias: Tensor | None, exact: bool, **options: Any
) -> tuple[Tensor, Tensor]:
    bias, factor = e_score_correction_bias, options["routed_scaling_factor"]
    if not _has_top_k(options):
        return reference.select_experts(router_logits, e_score_correction_bias=bias, **options)
    is_sigmoid = options["scoring_func"] == "sigmoid"
    weights, ids, _ = npu.backend().npu_moe_gating_top_k(
        router_logits,
        options["top_k"],
        bias=None if bias is None else bias.to(router_logits.dtype),
        k_group=options["topk_group"],
        group_count=options["num_expert_group"],
        group_select_mode=int(not exact or options["group_score"] == "top2_sum"),  # vLLM-Ascend always sums the top 2
        norm_type=int(is_sigmoid),
        routed_scaling_factor=factor,
    )
    if exact and options["renormalize"] and not is_sigmoid:  # newer ops do this within the same launch
        weights = weights * (factor / weights.sum(dim=-1, keepdim=True))
    return weights, ids


def _activation(options: Arguments) -> Activation:
    return Activation.from_keywords(
        **{key: options[key] for key in ("activation", *ACTIVATION_NUMBERS) if key in options}
    )


def _activate(x: Tensor, activation: Activation) -> Tensor:
    if activation == Activation():
        return npu.backend().npu_swiglu(x)
    if activation.name == "swiglu" and npu.chip() == ASCEND_910:
        numbers = {"alpha": activation.swiglu_alpha, "bias": activation.swiglu_beta}
        return npu.backend().npu_clipped_swiglu(
            x, limit=activation.swiglu_limit or NO_LIMIT, interleaved=False, **numbers
        )
    return reference.activate(x.float(), activation).to(x.dtype)


def _fuses_activation(activation: Activation, intermediate: int) -> bool:
    """Whether one op dequantises, activates and quantises again."""
    return activation == Activation() and intermediate % 64 == 0 and intermediate <= 10496


def _scale_for(scale: Tensor, dtype: torch.dtype) -> Tensor:
    return scale if dtype == torch.bfloat16 else scale.float()  # a 16-bit scale must be bf16, and gives bf16


def _mx_linear(x: Tensor, w: Tensor, w_scale: Tensor, algorithm: int) -> Tensor:
    ops = npu.backend()
    values, scale = ops.npu_dynamic_mx_quant(x, dst_type=torch.float8_e4m3fn, scale_alg=algorithm)
    types = dict.fromkeys(("scale_dtype", "pertoken_scale_dtype"), ops.float8_e8m0fnu)
    return ops.npu_quant_matmul(
        values, w, w_scale, pertoken_scale=scale, output_dtype=x.dtype, group_sizes=[1, 1, 32], **types
    )


def ffn_shared_expert_quant(
    hidden_states: Tensor,
    w13: Tensor,
    w13_scale: Tensor | None,
    w2: Tensor,
    w2_scale: Tensor | None,
    shared_gate_weight: Tensor | None = None,
    **options: Any,
) -> Tensor:
    ops, dtype, activation = npu.backend(), hidden_states.dtype, _activation(options)
    if w13_scale is None or w2_scale is None:
        result = _activate(hidden_states @ w13, activation) @ w2
    elif w2.dtype == torch.float8_e4m3fn:
        algorithm = int(options.get("mx_round_up", False))
        inner = _activate(_mx_linear(hidden_states, w13, w13_scale, algorithm), activation)
        result = _mx_linear(inner, w2, w2_scale, algorithm)
    else:
        x, scale = ops.npu_dynamic_quant(hidden_states)
        if _fuses_activation(activation, len(w2)):
            product = ops.npu_quant_matmul(x, w13, w13_scale.float(), output_dtype=torch.int32)
            x, scale = ops.npu_dequant_swiglu_quant(
                product, weight_scale=w13_scale.float(), activation_scale=scale, activate_left=True, quant_mode=1
            )
        else:
            product = ops.npu_quant_matmul(x, w13, w13_scale.float(), pertoken_scale=scale, output_dtype=dtype)
            x, scale = ops.npu_dynamic_quant(_activate(product, activation))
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


def takes_grouped_matmul(experts: int, depth: int, width: int, shared_rows: int, int4: bool = False) -> bool:
    """Whether the stock grouped matmul accepts these sizes."""
    fits = (depth, width) == (2048, 7168) if int4 else depth % 16 == 0 and width % 32 == 0 and width >= 256
    return fits and experts <= 256 and shared_rows <= 2048


def grouped_matmul_finalize_routing(
    x: Tensor, w: Tensor, group_list: Tensor, *, shared_input: Tensor, exact: bool, **keywords: Any
) -> Tensor:
    int4 = w.dtype == torch.int32
    experts, depth, width = len(w), x.shape[1], shared_input.shape[1]
    if not takes_grouped_matmul(experts, depth, width, len(shared_input), int4):
        raise RuntimeError(
            f"torch_npu has no grouped matmul for e = {experts}, k = {depth}, n = {width} "
            f"and {len(shared_input)} shared rows with {'int4' if int4 else 'int8'} weights"
        )
    if not int4 and npu.storage_format(w) != npu.FORMAT_NZ:  # it takes int8 weights only as NZ
        w = npu.nz_copy(w)
    return npu.backend().npu_grouped_matmul_finalize_routing(x, w, group_list, shared_input=shared_input, **keywords)


def fused_experts(
    hidden_states: Tensor,
    w13: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    expert_map: Tensor | None,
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

    if w13_scale is None or w2_scale is None:
        rows = matmul(_activate(matmul(x, w13), activation), w2)
    elif _fuses_activation(activation, w2.shape[1]):
        scales = {"weight_scale": w13_scale.float(), "activation_scale": scale, "group_index": counts}
        product = matmul(x, w13, output_dtype=torch.int32)
        x, scale = ops.npu_dequant_swiglu_quant(product, **scales, activate_left=True, quant_mode=1)
        rows = scaled(x, scale, w2, w2_scale)
    else:
        x, scale = ops.npu_dynamic_quant(_activate(scaled(x, scale, w13, w13_scale), activation))
        rows = scaled(x, scale, w2, w2_scale)
    return ops.npu_moe_token_unpermute(rows, places.abs(), topk_weights.to(dtype))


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
    return SEQUENCES[op](**arguments, exact=True)


def rival(op: str, arguments: Arguments) -> Callable[[], Any]:
    """The sequence, with the casts done that vLLM-Ascend does once, when it loads a model."""
    kept_in_fp32 = ("w13_scale", "shared_w13_scale", "e_score_bias", "e_score_correction_bias")
    floats = [name for name in kept_in_fp32 if arguments.get(name) is not None and arguments[name].itemsize > 1]
    prepared = arguments | {name: arguments[name].float() for name in floats}
    return lambda: SEQUENCES[op](**prepared, exact=False)


def caveats(op: str, arguments: Arguments) -> list[str]:
    """Where vLLM-Ascend has a kernel of its own that torch_npu lacks, and so is faster than this rival."""
    steps = {
        "the top-k": "scoring_func" in arguments and not _has_top_k(arguments),
        "the activation": arguments.get("w2_scale") is not None
        and (_activation(arguments) != Activation() or arguments["w2_scale"].itemsize == 1),
        "the first matmul with its activation": op in ("fused_experts", "moe_layer")
        and arguments.get("w2_scale") is not None,
    }
    return [
        f"vLLM-Ascend does {step} in one launch of its own, so it is faster than this torch_npu sequence."
        for step, applies in steps.items()
        if applies
    ]
