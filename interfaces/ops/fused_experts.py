"""`fused_experts`: dispatch, both matmuls, activation and weighted combine of the routed experts."""

import functools
from typing import Any

import torch
from torch import Tensor

from pypto_moe.interfaces.ops import checks, ffn, launches, strides
from pypto_moe.interfaces.ops.formats import check_scale, format_of, has_scales
from pypto_moe.interfaces.ops.library import allow_in_graph, operator, unflatten
from pypto_moe.interfaces.runtime import dispatch, tilings
from pypto_moe.interfaces.runtime.launch import Launch
from pypto_moe.interfaces.runtime.npu import schedules
from pypto_moe.kernels import specs
from pypto_moe.kernels.catalog import EXPERTS_DECODE, EXPERTS_LIST, EXPERTS_PLAN, EXPERTS_SORTED, MASK_TO_MAP
from pypto_moe.kernels.chips import Chip
from pypto_moe.kernels.sizes import round_up
from pypto_moe.kernels.specs import Activation, Format, Number, takes_activation
from pypto_moe.kernels.tiling.blocks import Layer, blocks_for
from pypto_moe.kernels.tiling.problem import EAGER_EXPERT_BUCKETS, EXPERT_BUCKETS, Operands, Problem, bucket
from pypto_moe.kernels.tiling.space import EXPERT_BLOCKS

MAX_SLOTS = 32
MAX_GLOBAL_EXPERTS = 2048
MAX_GATHERED = 2**31  # PyPTO's limit on the elements of a gather's source
WIDE_BYTES = 128 << 20  # of scratch for weights in 16 bits, unless one expert needs more


@functools.lru_cache(maxsize=256)
def _variant(
    chip: Chip, dtype: torch.dtype, quantize: bool, activation: str, w2_shape: torch.Size, top_k: int, capacity: int
) -> tuple[Problem, dict[str, Any]]:
    """The problem and the kernel's options. The largest layers take their tokens in shorter pieces."""
    format = format_of(dtype, quantize)
    format = specs.SOFT_FP8 if format is specs.FP8 and not chip.has_fp8 else format
    spec, (experts, intermediate, hidden) = unflatten(Activation, activation), w2_shape
    fitting = [
        size for size, block in EXPERT_BLOCKS.items() if (1 + size * top_k + experts * block) * hidden < MAX_GATHERED
    ]
    operands = Operands(None, format.tiled_as, spec.name)
    problem = Problem("fused_experts", min(capacity, fitting[-1]), hidden, 0, intermediate, operands)
    return problem, {"format": format, "activation": spec}


def _weight(name: str, weight: Tensor, format: Format) -> tuple[Tensor, bool]:
    """The weight as the kernel takes it, and whether it is transposed."""
    if format.allows_nz:
        return strides.stored_weight(name, weight, may_be_transposed=format is specs.UNQUANTIZED)
    return strides.dense(name, weight).view(torch.int8), False


def _room_to_widen(up: Tensor, down: Tensor, dtype: torch.dtype, most_experts: int) -> dict[str, Tensor]:
    experts = min(max(WIDE_BYTES // (2 * (up.numel() + down.numel()) // len(up)), 1), most_experts)
    layers = {"w13_wide": up, "w2_wide": down}
    return {name: w.new_empty(experts * w.shape[1], w.shape[2], dtype=dtype) for name, w in layers.items()}


def _check_values(ids: Tensor, expert_map: Tensor | None, expert_mask: Tensor | None, num_experts: int) -> None:
    known = num_experts
    if expert_mask is not None:
        checks.values_within("expert_mask", expert_mask, 0, 1)
        if (marked := int(expert_mask.sum())) > num_experts:
            raise ValueError(f"expert_mask must mark at most the {num_experts} local experts, got {marked}")
        known = len(expert_mask)
    elif expert_map is not None:
        checks.values_within("expert_map", expert_map, -1, num_experts - 1)
        known = len(expert_map)
    checks.values_within("topk_ids", ids, -1, known - 1)


def _counted(launch: Launch, capacity: int, routes: dict[str, Any]) -> tuple[Launch, dict[str, Tensor]]:
    """The plan for many tokens, and its tensors as the experts take them."""
    ids, weights, columns = routes["topk_ids"], routes["topk_weights"], launch.options["blocks"].experts + 1
    plan = {
        "ranks": weights.new_empty(columns, capacity),
        "slot_rows": ids.new_empty(capacity, ids.shape[1]),
        "ends": ids.new_empty(1, columns),
        "counting": weights.new_empty(1, capacity + launch.options["blocks"].size),
        "slot_weights": torch.empty_like(weights),
    }
    taken = {"counting": plan["counting"].view(-1, 1), "slot_weights": plan["slot_weights"].unsqueeze(2)}
    return Launch(EXPERTS_PLAN, routes | plan, {"block": launch.options["blocks"].size}), plan | taken


def _listed(launch: Launch, capacity: int, routes: dict[str, Any]) -> tuple[Launch, dict[str, Tensor]]:
    """The same for few tokens."""
    ids, weights, blocks = routes["topk_ids"], routes["topk_weights"], launch.options["blocks"]
    top_k = ids.shape[1]
    by_slot = {name: ids.new_empty(capacity, top_k) for name in ("slot_rows", "slot_experts")}
    lists = {
        "row_tokens": ids.new_empty(1, round_up(blocks.most_rows, 8)),
        "block_experts": ids.new_empty(1, round_up(blocks.most_rows // blocks.size + 2, 8)),
        "ends": ids.new_empty(1, blocks.experts + 1),
    }
    flat = {name: tensor.view(1, -1) for name, tensor in (by_slot | {"topk_ids": ids}).items()}
    tensors = flat | lists | {"expert_map": routes["expert_map"]}
    plan = Launch(EXPERTS_LIST, tensors, {"top_k": top_k, "block": blocks.size})
    return plan, by_slot | lists | {"row_tokens": lists["row_tokens"][0], "slot_weights": weights.unsqueeze(2)}


def _results(x: Tensor, rows: int, format: Format, is_listed: bool) -> dict[str, Tensor]:
    """Scratch for the experts' rows. A result can be too large for fp16 until it is weighted."""
    dtype = torch.bfloat16 if x.dtype == torch.bfloat16 else torch.float32
    if not is_listed or format is specs.UNQUANTIZED:
        return {"results": x.new_empty(rows, x.shape[1], dtype=dtype)}
    sums = {"results": x.new_empty(rows, x.shape[1], dtype=torch.int32 if format is specs.W8A8 else torch.float32)}
    has_scales = format.activation is not Number.FLOAT16
    return sums | {"result_scales": x.new_empty(rows, 1, dtype=torch.float32)} if has_scales else sums


def _run_sorted(launch: Launch, capacity: int, routes: dict[str, Any], out: Tensor) -> None:
    """Plan and run at most `capacity` tokens. `launch` has their hidden states and the experts' layers."""
    x, blocks, format = launch.first, launch.options["blocks"], launch.options["format"]
    plan, tensors = (_listed if blocks.is_listed else _counted)(launch, capacity, routes)
    if format is specs.W8A8 and launch.tensors["w13_smooth"] is None:  # each expert quantises a token alike
        quantized, scale = torch.empty_like(x, dtype=torch.int8), x.new_empty(x.shape[0], 1, dtype=torch.float32)
        plan = plan.with_tensors(hidden_states=x, quantized=quantized, token_scale=scale)
        tensors |= {"hidden_states": quantized, "token_scale": scale}
    launches.run(plan)
    tensors |= _results(x, blocks.rows_for(x.shape[0]), format, blocks.is_listed) | {"out": out.unsqueeze(1)}
    launches.run(launch._replace(tensors=launch.tensors | tensors, most_rows=blocks.most_rows))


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
    (num_tokens, top_k), local = topk_ids.shape, w2.shape[0]
    if num_tokens == 0:
        return
    ranges = EXPERT_BUCKETS if schedules.is_captured(hidden_states) else EAGER_EXPERT_BUCKETS
    chip, capacity = dispatch.target_chip(hidden_states), bucket(num_tokens, ranges)
    problem, options = _variant(chip, w2.dtype, quantize, activation, w2.shape, top_k, capacity)
    choice, capacity = tilings.choose(chip, problem), problem.max_tokens
    x = strides.activation("hidden_states", hidden_states)
    up, is_up_transposed = _weight("w13", w13, options["format"])
    down, is_down_transposed = _weight("w2", w2, options["format"])
    options = {**options, "transposed": (is_up_transposed, is_down_transposed)}
    tensors = {
        "hidden_states": x,
        "w13": up,
        "w13_scale": strides.optional("w13_scale", w13_scale),
        "w13_smooth": strides.optional("w13_smooth_scale", w13_smooth_scale),
        "w2": down,
        "w2_scale": strides.optional("w2_scale", w2_scale),
        "w2_smooth": strides.optional("w2_smooth_scale", w2_smooth_scale),
    }
    if not options["format"].allows_nz:
        tensors |= _room_to_widen(up, down, x.dtype, capacity * top_k if capacity == EXPERT_BUCKETS[0] else local)
    if dispatch.sees_values(x):
        _check_values(topk_ids, expert_map, expert_mask, local)
    ids, weights = (
        strides.activation("topk_ids", topk_ids).int(),
        strides.activation("topk_weights", topk_weights).float(),
    )
    table = strides.row("expert_map", expert_map)
    if (mask := strides.row("expert_mask", expert_mask)) is not None:
        table = torch.empty_like(mask)
        launches.run(Launch(MASK_TO_MAP, {"mask": mask.view(-1, 1), "expert_map": table.view(-1, 1)}, {}))
    routes = {"topk_ids": ids, "topk_weights": weights, "expert_map": table}

    if capacity == EXPERT_BUCKETS[0]:
        tensors |= routes | {"slot_results": weights.new_empty(num_tokens * top_k + 1, x.shape[1]), "out": out}
        return launches.run(Launch(EXPERTS_DECODE, tensors, options, choice))
    layer = Layer(local, local if table is None else table.shape[1], top_k)
    options["blocks"] = blocks_for(chip, problem, layer, choice.tiling)
    launch = Launch(EXPERTS_SORTED, tensors, options, choice)
    if num_tokens <= capacity:
        return _run_sorted(launch, capacity, routes, out)
    for piece in (slice(start, start + capacity) for start in range(0, num_tokens, capacity)):
        some = routes | {"topk_ids": ids[piece], "topk_weights": weights[piece]}
        _run_sorted(launch.with_tensors(hidden_states=x[piece]), capacity, some, out[piece])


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
    num_tokens, hidden = checks.token_matrix("hidden_states", hidden_states, checks.FLOAT16, "H", checks.MAX_WIDTH)
    device = hidden_states.device
    num_experts, intermediate, _ = checks.tensor(
        "w2", w2, (torch.int8, torch.float8_e4m3fn, hidden_states.dtype), ("local E", "I", hidden), device
    )
    checks.size("w2", "experts", num_experts, checks.MAX_EXPERTS)
    checks.size("w2", "rows", intermediate, checks.MAX_WIDTH)
    up_width = unflatten(Activation, activation).up_width(intermediate)
    checks.tensor("w13", w13, (w2.dtype,), (num_experts, hidden, up_width), device)
    check_scale("w13_scale", w13_scale, w13, format_of(w2.dtype))
    check_scale("w2_scale", w2_scale, w2, format_of(w2.dtype))

    quantize = checks.flag("quantize_activations", quantize_activations) and has_scales(w2)
    for name, smooth, width in (
        ("w13_smooth_scale", w13_smooth_scale, hidden),
        ("w2_smooth_scale", w2_smooth_scale, intermediate),
    ):
        if smooth is not None:
            checks.tensor(name, smooth, checks.FP32, (num_experts, width), device)
            if not quantize:
                raise ValueError(f"{name} must be None when activations are not quantised, got a tensor")

    _, top_k = checks.tensor("topk_ids", topk_ids, checks.INDEX, (num_tokens, "K"), device)
    checks.size("topk_ids", "columns", top_k, MAX_SLOTS)
    checks.tensor("topk_weights", topk_weights, checks.FLOAT, (num_tokens, top_k), device)
    if expert_map is not None and expert_mask is not None:
        raise ValueError("expert_mask must be None when expert_map is given, got both")
    for name, table in (("expert_map", expert_map), ("expert_mask", expert_mask)):
        if table is not None:
            checks.size(
                name, "entries", checks.tensor(name, table, checks.INT32, ("E",), device)[0], MAX_GLOBAL_EXPERTS
            )

    return quantize


@allow_in_graph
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
    """For each token, the weighted sum of its local experts' results. An id of -1 or a remote one adds nothing."""
    scales, tables = (w13_scale, w2_scale, w13_smooth_scale, w2_smooth_scale), (expert_map, expert_mask)
    spec, routes = ffn.check_activation(**activation), (topk_weights, topk_ids)
    quantize = _check_inputs(hidden_states, w13, w2, *routes, *scales, *tables, spec, quantize_activations)
    out = hidden_states.new_empty(*hidden_states.shape)
    return _fused_experts(
        hidden_states,
        *(w13, w13_scale, w13_smooth_scale, w2, w2_scale, w2_smooth_scale),
        *(topk_weights, topk_ids, expert_map, expert_mask, out, spec, quantize, False),
    )[0]
