"""`moe_layer`: gate, top-k, shared expert, routed experts and their sum."""

import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from pypto_moe.interfaces.ops import checks, experts, ffn, fixed_experts, launches, router, strides
from pypto_moe.interfaces.ops.arguments import PREFIXED_SHARED_EXPERT, ROUTED_EXPERTS, documented
from pypto_moe.interfaces.ops.fused_experts import _fused_experts
from pypto_moe.interfaces.ops.library import allow_in_graph, operator, unflatten
from pypto_moe.interfaces.ops.moe_fusion import _moe_fusion
from pypto_moe.interfaces.runtime import dispatch, targets
from pypto_moe.interfaces.runtime.launch import Launch
from pypto_moe.kernels.catalog import MOE_FUSION, SHARED_EXPERT
from pypto_moe.kernels.specs import Number, Routing, takes_activation
from pypto_moe.kernels.tiling import space
from pypto_moe.kernels.tiling.problem import Operands, Problem

SHARED = "shared_"
SHARED_EXPERTS_SHARE = 8  # it gets an eighth of the cores, since it runs beside the routed ones

_default_tiling = functools.lru_cache(maxsize=256)(space.default_tiling)


def _whole_layer(routed: Launch, tensors: dict[str, Any], options: dict[str, Any]) -> Launch:
    """The routed experts' launch, with the gate and with the shared expert of these tensors and options, if any."""
    x, gate_weight, block = routed.first, routed.tensors["gate_weight"], routed.tiling.block
    chip, hidden = targets.target_chip(x), x.shape[1]
    gate = Problem(MOE_FUSION.name, block, hidden, len(gate_weight), 0, Operands(router.gate_operands(x, gate_weight)))
    launch = routed.with_options(gate_tiling=_default_tiling(chip, gate))
    if not tensors:
        return launch
    intermediate = tensors["w2"].shape[options["transposed"][1]]
    shared = Problem(SHARED_EXPERT.name, block, hidden, 0, intermediate, ffn.shared_operands(options))
    tiling = _default_tiling(chip.with_cores(max(chip.cube_cores // SHARED_EXPERTS_SHARE, 1)), shared)
    named = {SHARED + name.removeprefix(SHARED): tensor for name, tensor in tensors.items()}
    return launch.with_tensors(**named, shared_result=x.new_empty(block, hidden)).with_options(
        shared_tiling=tiling, shared_format=options["format"], shared_transposed=options["transposed"]
    )


@operator("out")
def _moe_layer(
    hidden_states: Tensor,
    gate_weight: Tensor,
    e_score_correction_bias: Tensor | None,
    tid2eid: Tensor | None,
    input_ids: Tensor | None,
    w13: Tensor,
    w13_scale: Tensor | None,
    w13_smooth_scale: Tensor | None,
    w2: Tensor,
    w2_scale: Tensor | None,
    w2_smooth_scale: Tensor | None,
    expert_map: Tensor | None,
    expert_mask: Tensor | None,
    shared_w13: Tensor | None,
    shared_w13_scale: Tensor | None,
    shared_w2: Tensor | None,
    shared_w2_scale: Tensor | None,
    shared_gate_weight: Tensor | None,
    out: Tensor,
    routing: str,
    activation: str,
    quantize: bool,
    mx_round_up: bool,
) -> Iterator[Launch]:
    if hidden_states.shape[0] == 0:
        return
    x, spec = strides.activation("hidden_states", hidden_states), unflatten(Routing, routing)
    layers = w13, w13_scale, w13_smooth_scale, w2, w2_scale, w2_smooth_scale
    shared: tuple[Any, ...] = shared_w13, shared_w13_scale, shared_w2, shared_w2_scale, shared_gate_weight
    stacks, bias = (
        experts.Stacks.of(*layers, activation, quantize),
        strides.row("e_score_correction_bias", e_score_correction_bias),
    )
    tensors: dict[str, Any] = {}
    options: dict[str, Any] = ffn.NO_SHARED_EXPERT
    if shared_w13 is not None and shared_w2 is not None:
        tensors, options = ffn.shared_launch(
            shared_w13,
            shared_w13_scale,
            shared_w2,
            shared_w2_scale,
            shared_gate_weight,
            activation,
            mx_round_up,
            SHARED,
        )
    if dispatch.sees_values(x):
        experts.check_table_values(expert_map, expert_mask, stacks.num_experts)

    is_plain = expert_mask is None and options["format"].weight is not Number.MXFP8
    if is_plain and fixed_experts.serves(x, stacks, experts.known_ids(w2, expert_map, None)):
        routes = router.table_tensors(tid2eid, input_ids, len(gate_weight)) | {
            "gate_weight": router.stored_gate(gate_weight, x),
            "bias": bias,
            "expert_map": strides.row("expert_map", expert_map),
        }
        launch = _whole_layer(fixed_experts.launch(x, stacks, spec, routes, out), tensors, options)
        if launches.can_run(launch):
            yield launch
            return
    chosen = router.outputs(None, None, (x.shape[0], spec.top_k), x.device)
    result = x.new_empty(x.shape) if tensors else None
    inputs = x, gate_weight, e_score_correction_bias, tid2eid, input_ids
    yield from _moe_fusion.launches(*inputs, *shared, *chosen, result, None, routing, activation, mx_round_up)
    yield from _fused_experts.launches(x, *layers, *chosen, expert_map, expert_mask, out, activation, quantize)
    if result is not None:
        out += result


@checks.remembered
def _check_router(hidden_states: Tensor, gate_weight: Tensor, bias: Any) -> int:
    """Returns E."""
    _, hidden = checks.token_matrix("hidden_states", hidden_states, checks.FLOAT16, "H", checks.MAX_WIDTH)
    num_experts = router.check_gate_weight(gate_weight, hidden, hidden_states.device)
    if bias is not None:
        checks.tensor("e_score_correction_bias", bias, checks.FP32_OR_BF16, (num_experts,), hidden_states.device)
    return num_experts


_check_experts, _check_shared = checks.remembered(experts.check_experts), checks.remembered(ffn.check_shared)


@documented(**ROUTED_EXPERTS, **PREFIXED_SHARED_EXPERT)
@allow_in_graph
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
    """A whole MoE layer on one rank: the gate, top-k, shared expert, routed experts and their sum.

    `w13` and `w2` must cover all E experts, or else `expert_map` or `expert_mask` must. Leave out the
    `shared_` arguments if the layer has no shared expert. Its I may differ from that of the routed
    experts, but its activation is the same.

    Returns:
        This rank's part of the layer's result, [T, H] in the type of `hidden_states`.
    """
    x, bias, spec = hidden_states, e_score_correction_bias, ffn.check_activation(**activation)
    layers, tables = (w13, w13_scale, w13_smooth_scale, w2, w2_scale, w2_smooth_scale), (expert_map, expert_mask)
    shared = shared_w13, shared_w13_scale, shared_w2, shared_w2_scale, shared_gate_weight
    num_experts, quantize = (
        _check_router(x, gate_weight, bias),
        _check_experts(x, *layers, *tables, spec, quantize_activations),
    )
    if any(tensor is not None for tensor in shared):
        _check_shared(x, *shared, spec, mx_round_up, SHARED)
    if not checks.is_true((known := experts.known_ids(w2, *tables)) >= num_experts):
        raise ValueError(f"w2, expert_map or expert_mask must cover the gate's {num_experts} experts, got {known}")
    slots, routing = router.check_routing(
        num_experts,
        has_bias=bias is not None,
        is_hashed=tid2eid is not None,
        top_k=top_k,
        renormalize=renormalize,
        topk_group=topk_group,
        num_expert_group=num_expert_group,
        scoring_func=scoring_func,
        group_score=group_score,
        routed_scaling_factor=routed_scaling_factor,
    )
    checks.integer("top_k", slots, 1, experts.MAX_SLOTS)
    router.check_table(tid2eid, input_ids, (x.shape[0], slots), x.device)
    inputs, out = (x, gate_weight, bias, tid2eid, input_ids, *layers, *tables, *shared), x.new_empty(*x.shape)
    return _moe_layer(*inputs, out, routing, spec, quantize, bool(mx_round_up), False)[0]
