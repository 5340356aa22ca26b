"""A whole MoE layer for up to 16 tokens, or its routed experts alone, on the fixed schedule of `blocks/places.py`.

Three steps follow one another behind barriers: the gate beside the tokens' quantisation, all experts, and the sums.
"""

from dataclasses import replace

import pypto

from pypto_moe.kernels.blocks.ffn import Experts
from pypto_moe.kernels.blocks.linear import Operand, Stack
from pypto_moe.kernels.blocks.matmul import store_gate_strip
from pypto_moe.kernels.blocks.places import Routes
from pypto_moe.kernels.blocks.quant import quantize
from pypto_moe.kernels.blocks.results import Results, Slots
from pypto_moe.kernels.blocks.router import Router
from pypto_moe.kernels.blocks.rows import ONE_ROW, Index, Rows, clamp, row_of, tile_rows, to_fp32
from pypto_moe.kernels.blocks.shared_expert import SharedExpert
from pypto_moe.kernels.jit import (
    across_inputs,
    can_combine,
    fixed,
    given,
    jit_options,
    keep_out_of_l2,
    per_token,
    table,
    weight,
)
from pypto_moe.kernels.specs import W8A8, Activation, Format, Routing
from pypto_moe.kernels.tiling.classes import FfnTiling, PlacesTiling, StripTiling

ALL_TILES = 1024


def _store_tokens(first: Index, count: int, hidden_states: pypto.Tensor, x: Operand) -> None:
    """Fill so many rows of the experts' operand. Those past the last token get that token again."""
    pypto.set_pass_options(vec_nbuffer_setting=across_inputs(count))
    tile_rows(1, hidden_states.shape[1])
    for row in (first + step for step in range(count)):
        token = to_fp32(row_of(hidden_states, pypto.min(row, hidden_states.shape[0] - 1)))
        if x.scale is None:
            pypto.assemble(pypto.cast(token, x.values.dtype), [row, 0], x.values)
        else:
            for result, target in zip(quantize(token), (x.values, x.scale), strict=True):
                pypto.assemble(result, [row, 0], target)


def _store_shared(
    rows: Rows, shared: SharedExpert, hidden_states: pypto.Tensor, x: Operand, out: pypto.Tensor, tiling: FfnTiling
) -> None:
    tile_rows(tiling.quant_rows, hidden_states.shape[1])
    tokens = rows.load(hidden_states)
    quantized = x.rows(rows) if shared.format is W8A8 and x.scale is not None else None
    shared.store(rows, tokens, to_fp32(tokens), out, tiling, quantized)


def _store_places(trip: Index, routes: Routes, experts: Experts, x: Operand, results: Results) -> None:
    tiling = routes.tiling
    for number, (expert, is_used) in enumerate(routes.experts_of(trip)):
        rows = Rows((number * tiling.trips + trip) * tiling.block, tiling.block, tiling.block)
        experts.at(expert, is_used=is_used).store_unscaled(rows, x, results.rows, results.row_scales)
    if tiling.group == 1:
        pypto.set_pass_options(cube_nbuffer_setting={0: 1, -1: tiling.cube_merge})
    else:
        # Tasks that differ only in the value that they read get the same code, and so the same expert. So the like
        # tiles of all a trip's places are one task.
        pypto.set_pass_options(cube_nbuffer_setting={-1: ALL_TILES}, vec_nbuffer_setting=across_inputs(ALL_TILES))


def _store_sums(
    results: Results, shared: pypto.Tensor | None, num_tokens: Index, out: pypto.Tensor, tiling: PlacesTiling
) -> None:
    """A task for each strip of each token's columns. One past the last token repeats that token, and stores nothing."""
    pypto.set_pass_options(sg_set_scope=1)
    height = (tiling.places - 1) * tiling.block + 1  # from the token's row in the first place to that in the last
    for row in range(tiling.block):
        # If the first store's offset is a constant, PyPTO 0.2.0 takes the others' for 0 and logs an overlap.
        token = pypto.min(row, num_tokens - 1) if tiling.block > 1 else 0
        for first in range(0, out.shape[2], tiling.out_columns):
            strip = results.part(token, height, first, min(tiling.out_columns, out.shape[2] - first))
            for column, total in strip.sums(Rows(token, 1, 1), out.dtype):
                shape, place = total.shape, [token, 0, first + column]
                if shared is not None:
                    both = pypto.add(to_fp32(total), to_fp32(pypto.view(shared, shape, place)))
                    total = pypto.cast(both, out.dtype)
                if row:
                    valid = [clamp(num_tokens - row, 0, 1), *shape[1:]]
                    total = pypto.view(total, shape, [0, 0, 0], valid_shape=valid)
                pypto.assemble(total, place, out)


@pypto.frontend.jit(**jit_options(blocks_in_flight=72))
def decode_layer(
    hidden_states: per_token(),
    gate_weight: weight(),
    bias: fixed(),
    tid2eid: fixed(),
    input_ids: table(),
    topk_weights: per_token(),  # these two are given if the gate is not
    topk_ids: per_token(),
    expert_map: fixed(),
    w13: weight(3),
    w13_scale: fixed(),
    w2: weight(3),
    w2_scale: fixed(),
    w13_smooth: fixed(),
    w2_smooth: fixed(),
    shared_w13: weight(),
    shared_w13_scale: fixed(),
    shared_w2: weight(),
    shared_w2_scale: fixed(),
    shared_gate_weight: fixed(),
    place_results: fixed(),  # scratch: a block for each place. As the kernel's own tensor it would take gigabytes
    shared_result: fixed(),  # scratch: one block
    out: per_token(3),  # [T, 1, H]
    routing: Routing,
    format: Format,
    activation: Activation,
    transposed: tuple[bool, bool],
    shared_format: Format,
    shared_transposed: tuple[bool, bool],
    gate_tiling: StripTiling | None,
    shared_tiling: FfnTiling | None,
    tiling: PlacesTiling,
    none_cacheable: bool,
):
    pypto.experimental.set_operation_options(combine_axis=routing.top_k > 1 and can_combine(gate_weight, w2, shared_w2))
    keep_out_of_l2(none_cacheable, gate_weight, w13, w2, shared_w13, shared_w2)
    num_tokens = hidden_states.shape[0]
    hidden = hidden_states.shape[1]
    block, top_k = tiling.block, routing.top_k
    rows = ONE_ROW if block == 1 else Rows.at(0, block, num_tokens)
    up = Stack.of(format, w13, w13_scale, w13_smooth, transposed[0])
    down = Stack.of(format, w2, w2_scale, w2_smooth, transposed[1])
    experts = Experts(up, activation, down, replace(tiling, quant_rows=1), out.dtype)

    logits = None
    if gate_tiling is not None:
        logits = pypto.tensor([block, gate_weight.shape[0]], pypto.DT_FP32, "logits")
        for strip in pypto.loop(gate_tiling.strips):
            store_gate_strip(rows, hidden_states, gate_weight, strip, gate_tiling, logits)
    shares_quantization = format is W8A8 and given(w13_smooth) is None
    values = pypto.tensor([block, hidden], pypto.DT_INT8 if shares_quantization else out.dtype, "values")
    token_scale = pypto.tensor([block, 1], pypto.DT_FP32, "token_scale")
    x = Operand(values, token_scale if shares_quantization else None)
    for first in pypto.loop(0, block, tiling.quant_rows):
        _store_tokens(first, tiling.quant_rows, hidden_states, x)

    router = Router(bias, tid2eid, input_ids, topk_weights, topk_ids, routing, (0, 0))
    routes = Routes(router, logits, expert_map, w13.shape[0], num_tokens, tiling)
    slot_rows = pypto.tensor([block, top_k], pypto.DT_INT32, "slot_rows")
    slot_experts = pypto.tensor([block, top_k], pypto.DT_INT32, "slot_experts")
    slot_weights = pypto.tensor([block, top_k], pypto.DT_FP32, "slot_weights")
    row_scales = pypto.tensor([tiling.places * block, 1], pypto.DT_FP32, "row_scales")
    slots = Slots(slot_rows, slot_experts, slot_weights, routes.may_drop)
    results = Results(slots, place_results, row_scales if format is W8A8 else None, down.scales)
    for _ in pypto.loop(1, submit_before_loop=True):
        routes.store_slots(slots)
    if shared_tiling is not None:
        linears = shared_w13, shared_w13_scale, shared_w2, shared_w2_scale
        shared = SharedExpert(*linears, shared_gate_weight, shared_format, activation, shared_transposed)
        for _ in pypto.loop(1):
            _store_shared(rows, shared, hidden_states, x, shared_result, shared_tiling)
    for trip in pypto.loop(tiling.trips):
        _store_places(trip, routes, experts, x, results)

    pypto.set_vec_tile_shapes(block, top_k, 8)
    by_slot = pypto.reshape(slot_weights, [block, top_k, 1], inplace=True)
    by_token = None if shared_tiling is None else pypto.reshape(shared_result, [block, 1, hidden], inplace=True)
    for _ in pypto.loop(1, submit_before_loop=True):
        _store_sums(results.with_weights(by_slot), by_token, num_tokens, out, tiling)
