"""Each op as the sequence of `torch_npu` ops that vLLM-Ascend runs: the golden and the rival on a device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pypto_moe.interfaces.model.config import MoEConfig
from pypto_moe.interfaces.runtime import npu
from pypto_moe.kernels.specs import Activation


def computes(model: MoEConfig) -> bool:
    """Whether the sequences here have all of this model's maths."""
    is_plain = model.activation == model.shared_activation == Activation()
    return (
        is_plain
        and model.routing.scoring in ("sigmoid", "softmax")
        and not (model.gated_shared or model.hash_vocabulary)
    )


def gate(hidden_states: Tensor, gate_weight: Tensor) -> Tensor:
    return torch.nn.functional.linear(hidden_states.float(), gate_weight.float())


def select_experts(
    router_logits: Tensor,
    e_score_correction_bias: Tensor | None,
    top_k: int,
    renormalize: bool,
    topk_group: int,
    num_expert_group: int,
    scoring_func: str,
    routed_scaling_factor: float,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    sigmoid, bias = scoring_func == "sigmoid", e_score_correction_bias
    if sigmoid and not renormalize:
        raise ValueError("npu_moe_gating_top_k always renormalises sigmoid scores")
    weights, ids, _ = npu.backend().npu_moe_gating_top_k(
        router_logits,
        top_k,
        bias=None if bias is None else bias.to(router_logits.dtype),
        k_group=topk_group,
        group_count=num_expert_group,
        group_select_mode=int(bias is not None),
        norm_type=int(sigmoid),
        routed_scaling_factor=routed_scaling_factor,
    )
    if renormalize and not sigmoid:
        weights = weights * (routed_scaling_factor / weights.sum(dim=-1, keepdim=True))
    return weights, ids


def _matmul(x: Tensor, x_scale: Tensor, w: Tensor, w_scale: Tensor, dtype: torch.dtype) -> Tensor:
    scale = w_scale if dtype == torch.bfloat16 else w_scale.float()  # a 16-bit scale must be bf16, and gives bf16
    return npu.backend().npu_quant_matmul(x, w, scale, pertoken_scale=x_scale, output_dtype=dtype)


def ffn_shared_expert_quant(
    hidden_states: Tensor, w13: Tensor, w13_scale: Tensor, w2: Tensor, w2_scale: Tensor, **_: Any
) -> Tensor:
    """The plain five-op chain, which takes any intermediate size."""
    ops, dtype = npu.backend(), hidden_states.dtype
    x, x_scale = ops.npu_dynamic_quant(hidden_states)
    act, act_scale = ops.npu_dynamic_quant(ops.npu_swiglu(_matmul(x, x_scale, w13, w13_scale, dtype)))
    return _matmul(act, act_scale, w2, w2_scale, dtype)


def served_ffn(hidden_states: Tensor, w13: Tensor, w13_scale: Tensor, w2: Tensor, w2_scale: Tensor, **_: Any) -> Tensor:
    """The four launches that vLLM-Ascend serves with. Like it, pass an fp32 `w13_scale` to spare a cast."""
    ops = npu.backend()
    x, x_scale = ops.npu_dynamic_quant(hidden_states)
    product = ops.npu_quant_matmul(x, w13, w13_scale.float(), output_dtype=torch.int32)
    act, act_scale = ops.npu_dequant_swiglu_quant(
        product, weight_scale=w13_scale.float(), activation_scale=x_scale, activate_left=True, quant_mode=1
    )
    return _matmul(act, act_scale, w2, w2_scale, hidden_states.dtype)


def _fused(ffn: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, Tensor, Tensor | None]]:
    def sequence(
        gate_weight: Tensor,
        hidden_states: Tensor,
        e_score_bias: Tensor | None,
        w13: Tensor | None,
        w13_scale: Tensor,
        w2: Tensor,
        w2_scale: Tensor,
        **routing: Any,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        weights, ids = select_experts(gate(hidden_states, gate_weight), e_score_bias, **routing)
        return weights, ids, None if w13 is None else ffn(hidden_states, w13, w13_scale, w2, w2_scale)

    return sequence


def takes_grouped_matmul(experts: int, depth: int, width: int, shared_rows: int, int4: bool = False) -> bool:
    """Whether the stock grouped matmul accepts these sizes."""
    fits = (depth, width) == (2048, 7168) if int4 else depth % 16 == 0 and width % 32 == 0 and width >= 256
    return fits and experts <= 256 and shared_rows <= 2048


def grouped_matmul_finalize_routing(
    x: Tensor, w: Tensor, group_list: Tensor, *, shared_input: Tensor, **keywords: Any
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
    w13_scale: Tensor,
    w2_scale: Tensor,
    expert_map: Tensor | None,
    **_: Any,
) -> Tensor:
    """W8A8 SwiGLU, as the shared expert's chain on every token for each expert.

    vLLM-Ascend serves these with faster ops of its own, which torch_npu lacks.
    """
    local = topk_ids if expert_map is None else expert_map[topk_ids.long()]
    up, down = npu.as_nd(w13), npu.as_nd(w2)  # to slice
    out = torch.zeros_like(hidden_states, dtype=torch.float32)
    for expert in range(len(w13)):
        result = ffn_shared_expert_quant(hidden_states, up[expert], w13_scale[expert], down[expert], w2_scale[expert])
        out += result * (topk_weights * (local == expert)).sum(dim=1, keepdim=True)
    return out.to(hidden_states.dtype)


GOLDEN: dict[str, Callable[..., Any]] = {
    "gate": gate,
    "select_experts": select_experts,
    "ffn_shared_expert_quant": ffn_shared_expert_quant,
    "moe_fusion": _fused(ffn_shared_expert_quant),
    "grouped_matmul_finalize_routing": grouped_matmul_finalize_routing,
    "fused_experts": fused_experts,
}
SERVED: dict[str, Callable[..., Any]] = GOLDEN | {
    "ffn_shared_expert_quant": served_ffn,
    "moe_fusion": _fused(served_ffn),
}
