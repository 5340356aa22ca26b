"""`fused_experts`: dispatch, both matmuls, activation and weighted combine of the routed experts."""

import functools

import torch
from torch import Tensor

from pypto_moe.interfaces import checks, memory, tilings
from pypto_moe.interfaces.library import allow_in_graph, operator
from pypto_moe.interfaces.ops import common, experts_on_cpu
from pypto_moe.interfaces.runtime import dispatch
from pypto_moe.interfaces.runtime.launch import Launch
from pypto_moe.kernels.config import Experts, Plan
from pypto_moe.kernels.tiling.problem import EXPERT_BUCKETS, Problem, bucket

FP8 = torch.float8_e4m3fn
MAX_SLOTS = 32
MAX_GLOBAL_EXPERTS = 2048
WEIGHTS = (1, 4)  # their places among both kernels' tensors

_cached_experts = functools.lru_cache(maxsize=64)(Experts)
_cached_plan = functools.lru_cache(maxsize=64)(Plan)


def _weight_kind(dtype: torch.dtype, quantize: bool, soc: str) -> str:
    if dtype == FP8:
        return "fp8" if quantize and soc == "950" else "fp8_bytes"
    return "int8" if dtype == torch.int8 else "half"


def _layer(name: str, w: Tensor, scale: Tensor | None, smooth: Tensor | None, experts: Experts) -> tuple[Tensor, ...]:
    weight = memory.dense(name, w) if experts.is_widened else memory.weight(name, w)  # only the cube reads NZ
    return (
        weight.view(torch.int8) if experts.weights == "fp8_bytes" else weight,
        common.optional_matrix(f"{name}_scale", scale, w),
        common.optional_matrix(f"{name}_smooth_scale", smooth, w),
    )


@operator("out")
def _fused_experts(
    hidden_states: Tensor,
    w13: Tensor,
    w13_scale: Tensor | None,
    w13_smooth_scale: Tensor | None,
    w2: Tensor,
    w2_scale: Tensor | None,
    w2_smooth_scale: Tensor | None,
    topk_weights: Tensor,
    topk_ids: Tensor,
    expert_map: Tensor | None,
    expert_mask: Tensor | None,
    out: Tensor,
    activation: str,
    quantize: bool,
) -> None:
    (num_tokens, top_k), (num_experts, intermediate, hidden) = topk_ids.shape, w2.shape
    if num_tokens == 0:
        return
    soc = dispatch.target_soc(hidden_states)
    kind = _weight_kind(w13.dtype, quantize, soc)
    experts = _cached_experts(activation, kind, quantize, w13_smooth_scale is not None, w2_smooth_scale is not None)
    operands = f"{kind}{'+half' if experts.is_widened else ''} {activation}"
    problem = Problem("fused_experts", bucket(num_tokens, EXPERT_BUCKETS), hidden, 0, intermediate, operands)
    tiling = tilings.choose(soc, problem).tiling
    plan = _cached_plan(num_experts, expert_map is not None or expert_mask is not None, tiling.block)

    x, ids = memory.activation("hidden_states", hidden_states), memory.activation("topk_ids", topk_ids)
    weights = memory.activation("topk_weights", topk_weights)
    layers = _layer("w13", w13, w13_scale, w13_smooth_scale, experts) + _layer(
        "w2", w2, w2_scale, w2_smooth_scale, experts
    )
    may_be_nz = () if experts.is_widened else WEIGHTS
    if dispatch.runs_on_cpu(x):
        local = experts_on_cpu.local_ids(ids, expert_map, expert_mask, num_experts)
    if interpreted := dispatch.interprets(x):
        experts_on_cpu.require_memory(local, w13, w2, experts, tiling.block, problem.max_tokens)
    if expert_mask is not None:
        expert_map = common.running_totals(memory.row("expert_mask", expert_mask).view(-1, 1), mask_to_map=True).view(
            -1
        )
    map_row = common.optional_row("expert_map", expert_map, x)

    capacity = problem.max_tokens
    if capacity == EXPERT_BUCKETS[0]:
        slot_results = weights.new_empty(num_tokens * top_k + 1, hidden)
        tensors = x, *layers, weights, ids, map_row, slot_results, out
        launch = Launch("experts_decode", tensors, (11,), (plan, experts, tiling), problem, may_be_nz, scratch=(10,))
        return experts_on_cpu.run_decode(launch, local) if interpreted else dispatch.run(launch)

    tables = (
        weights.new_empty(capacity, num_experts + 1),
        ids.new_empty(capacity, top_k),
        ids.new_empty(1, num_experts + 1),
    )
    if (1 + capacity * top_k + num_experts * tiling.block) * hidden >= 2**31:  # PyPTO's limit for a gather's source
        raise ValueError(f"w13 must have fewer than {num_experts} experts at H = {hidden} with {top_k} slots a token")
    most_rows = 1 + capacity * min(top_k, num_experts) + num_experts * (tiling.block - 1)
    pairs = min(num_tokens, capacity) * min(top_k, num_experts)
    results = x.new_empty(1 + pairs + min(num_experts, pairs) * (tiling.block - 1), hidden)
    run = experts_on_cpu.run_sorted if interpreted else dispatch.run
    whole = x, weights, ids, out
    pieces = [whole] if num_tokens <= capacity else zip(*(tensor.split(capacity) for tensor in whole), strict=True)
    for some_x, some_weights, some_ids, some_out in pieces:
        slot_weights = torch.empty_like(some_weights)
        dispatch.run(
            Launch(
                "experts_plan",
                (some_ids, some_weights, map_row, *tables, slot_weights),
                (3, 4, 5, 6),
                (plan,),
                plans=True,
            )
        )
        tensors = (
            some_x,
            *layers,
            dispatch.counting(x.device),
            tables[0],
            tables[1][: some_x.shape[0]],
            tables[2],
            slot_weights[..., None],
            results,
            some_out[:, None],
        )
        run(
            Launch(
                "experts_sorted",
                tensors,
                (13,),
                (experts, tiling),
                problem,
                may_be_nz,
                scratch=(12,),
                most_rows=most_rows,
            )
        )


def _check_scale(name: str, scale: Tensor | None, shape: tuple[int, int], w: Tensor) -> None:
    if w.element_size() == 1:
        checks.tensor(name, scale, checks.FLOAT, shape, w.device)
    elif scale is not None:
        raise ValueError(f"{name} must be None with {w.dtype} weights, got a tensor")


@checks.remembered
def _check_inputs(
    hidden_states: Tensor,
    w13: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    w13_scale: Tensor | None,
    w2_scale: Tensor | None,
    w13_smooth_scale: Tensor | None,
    w2_smooth_scale: Tensor | None,
    expert_map: Tensor | None,
    expert_mask: Tensor | None,
    activation: str,
    quantize_activations: bool,
) -> bool:
    """Returns whether activations are quantised."""
    num_tokens, hidden = checks.token_matrix("hidden_states", hidden_states, checks.HALF, "H", checks.MAX_WIDTH)
    device = hidden_states.device
    checks.one_of("activation", activation, ("swiglu", "gelu"))
    num_experts, intermediate, _ = checks.tensor(
        "w2", w2, (torch.int8, FP8, hidden_states.dtype), ("local E", "I", hidden), device
    )
    checks.size("w2", "experts", num_experts, checks.MAX_EXPERTS)
    checks.size("w2", "rows", intermediate, checks.MAX_WIDTH)
    up_width = intermediate * (2 if activation == "swiglu" else 1)
    checks.tensor("w13", w13, (w2.dtype,), (num_experts, hidden, up_width), device)
    _check_scale("w13_scale", w13_scale, (num_experts, up_width), w13)
    _check_scale("w2_scale", w2_scale, (num_experts, hidden), w2)

    quantize = checks.flag("quantize_activations", quantize_activations) and w2.element_size() == 1
    for name, smooth, width in (
        ("w13_smooth_scale", w13_smooth_scale, hidden),
        ("w2_smooth_scale", w2_smooth_scale, intermediate),
    ):
        if smooth is not None:
            checks.tensor(name, smooth, checks.FP32, (num_experts, width), device)
            if not quantize:
                raise ValueError(f"{name} must be None when activations are not quantised, got a tensor")

    _, top_k = checks.tensor("topk_ids", topk_ids, checks.INT32, (num_tokens, "K"), device)
    checks.size("topk_ids", "columns", top_k, MAX_SLOTS)
    checks.tensor("topk_weights", topk_weights, checks.FP32, (num_tokens, top_k), device)
    if expert_map is not None and expert_mask is not None:
        raise ValueError("expert_mask must be None when expert_map is given, got both")
    for name, table in (("expert_map", expert_map), ("expert_mask", expert_mask)):
        if table is not None:
            checks.size(
                name, "entries", checks.tensor(name, table, checks.INT32, ("E",), device)[0], MAX_GLOBAL_EXPERTS
            )

    return quantize


@allow_in_graph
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
    activation: str = "swiglu",
    quantize_activations: bool = True,
) -> Tensor:
    """For each token, the weighted sum of its local experts' results. An id of -1 or a remote one adds nothing."""
    scales, tables = (w13_scale, w2_scale, w13_smooth_scale, w2_smooth_scale), (expert_map, expert_mask)
    quantize = _check_inputs(
        hidden_states, w13, w2, topk_weights, topk_ids, *scales, *tables, activation, quantize_activations
    )
    out = hidden_states.new_empty(*hidden_states.shape)
    _fused_experts(
        hidden_states,
        *(w13, w13_scale, w13_smooth_scale, w2, w2_scale, w2_smooth_scale),
        *(topk_weights, topk_ids, expert_map, expert_mask, out, activation, quantize),
    )
    return out
