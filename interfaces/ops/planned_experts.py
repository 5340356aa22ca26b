"""The launches of the routed experts whose loops follow the routing: slot by slot, or sorted by a plan."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from pypto_moe.interfaces.ops.experts import Stacks, result_dtype, unscaled_dtype
from pypto_moe.interfaces.runtime import targets, tilings
from pypto_moe.interfaces.runtime.launch import Launch
from pypto_moe.interfaces.runtime.npu import schedules
from pypto_moe.kernels import specs
from pypto_moe.kernels.catalog import EXPERTS_DECODE, EXPERTS_LIST, EXPERTS_PLAN, EXPERTS_SORTED
from pypto_moe.kernels.sizes import round_up
from pypto_moe.kernels.specs import Format, Number
from pypto_moe.kernels.tiling.blocks import Layer, blocks_for
from pypto_moe.kernels.tiling.problem import EAGER_EXPERT_BUCKETS, EXPERT_BUCKETS, Operands, Problem, bucket
from pypto_moe.kernels.tiling.space import EXPERT_BLOCKS

MAX_GATHERED = 2**31  # PyPTO's limit on the elements of a gather's source
WIDE_BYTES = 128 << 20  # of scratch for weights in 16 bits, unless one expert needs more


@functools.lru_cache(maxsize=256)
def _problem(operands: Operands, experts: int, intermediate: int, hidden: int, top_k: int, capacity: int) -> Problem:
    """The largest layers take their tokens in shorter pieces."""
    fitting = [
        size for size, block in EXPERT_BLOCKS.items() if (1 + size * top_k + experts * block) * hidden < MAX_GATHERED
    ]
    return Problem("fused_experts", min(capacity, fitting[-1]), hidden, 0, intermediate, operands)


def _room_to_widen(up: Tensor, down: Tensor, dtype: torch.dtype, most_experts: int) -> dict[str, Tensor]:
    experts = min(max(WIDE_BYTES // (2 * (up.numel() + down.numel()) // len(up)), 1), most_experts)
    layers = {"w13_wide": up, "w2_wide": down}
    return {name: w.new_empty(experts * w.shape[1], w.shape[2], dtype=dtype) for name, w in layers.items()}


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
    """Scratch for the experts' rows. Those of a list are left unscaled."""
    dtype = unscaled_dtype(format, x.dtype) if is_listed else result_dtype(x.dtype)
    results = {"results": x.new_empty(rows, x.shape[1], dtype=dtype)}
    has_scales = is_listed and format.activation is not Number.FLOAT16
    return results | {"result_scales": x.new_empty(rows, 1, dtype=torch.float32)} if has_scales else results


def _sorted(launch: Launch, capacity: int, routes: dict[str, Any], out: Tensor) -> Iterator[Launch]:
    """Plan and run at most `capacity` tokens. `launch` has their hidden states and the experts' layers."""
    x, blocks, format = launch.first, launch.options["blocks"], launch.options["format"]
    plan, tensors = (_listed if blocks.is_listed else _counted)(launch, capacity, routes)
    if format is specs.W8A8 and launch.tensors["w13_smooth"] is None:  # each expert quantises a token alike
        quantized, scale = torch.empty_like(x, dtype=torch.int8), x.new_empty(x.shape[0], 1, dtype=torch.float32)
        plan = plan.with_tensors(hidden_states=x, quantized=quantized, token_scale=scale)
        tensors |= {"hidden_states": quantized, "token_scale": scale}
    yield plan
    tensors |= _results(x, blocks.rows_for(x.shape[0]), format, blocks.is_listed) | {"out": out.unsqueeze(1)}
    yield launch._replace(tensors=launch.tensors | tensors, most_rows=blocks.most_rows)


def launches(x: Tensor, stacks: Stacks, routes: dict[str, Any], out: Tensor) -> Iterator[Launch]:
    """`routes` has the kernels' `topk_ids`, `topk_weights` and `expert_map`."""
    ids, weights, table = routes["topk_ids"], routes["topk_weights"], routes["expert_map"]
    (num_tokens, top_k), chip = ids.shape, targets.target_chip(x)
    ranges = EXPERT_BUCKETS if schedules.is_captured(x) else EAGER_EXPERT_BUCKETS
    problem = _problem(
        stacks.operands, stacks.num_experts, stacks.intermediate, x.shape[1], top_k, bucket(num_tokens, ranges)
    )
    choice, capacity = tilings.choose(chip, problem), problem.max_tokens
    tensors, is_by_slot = {"hidden_states": x, **stacks.tensors}, capacity == EXPERT_BUCKETS[0]
    if stacks.format.needs_widening:
        most = capacity * top_k if is_by_slot else stacks.num_experts
        tensors |= _room_to_widen(tensors["w13"], tensors["w2"], x.dtype, most)
    if is_by_slot:
        tensors |= routes | {"slot_results": weights.new_empty(num_tokens * top_k + 1, x.shape[1]), "out": out}
        yield Launch(EXPERTS_DECODE, tensors, stacks.options, choice)
        return
    layer = Layer(stacks.num_experts, stacks.num_experts if table is None else table.shape[1], top_k)
    options = stacks.options | {"blocks": blocks_for(chip, problem, layer, choice.tiling)}
    launch = Launch(EXPERTS_SORTED, tensors, options, choice)
    if num_tokens <= capacity:
        yield from _sorted(launch, capacity, routes, out)
        return
    for piece in (slice(start, start + capacity) for start in range(0, num_tokens, capacity)):
        some = routes | {"topk_ids": ids[piece], "topk_weights": weights[piece]}
        yield from _sorted(launch.with_tensors(hidden_states=x[piece]), capacity, some, out[piece])
