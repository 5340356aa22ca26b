"""Gate, expert selection and shared expert in one launch.

Routing and the FFN share only their input, so the scheduler runs them side by side.
"""

import pypto

from pypto_moe.kernels.blocks.matmul import gate_products, store_gate_strip
from pypto_moe.kernels.blocks.router import Router
from pypto_moe.kernels.blocks.rows import Rows, tile_rows, to_fp32
from pypto_moe.kernels.blocks.shared_expert import SharedExpert
from pypto_moe.kernels.jit import (
    can_combine,
    fixed,
    given,
    jit_options,
    keep_out_of_l2,
    loop_end,
    per_token,
    scales,
    table,
    weight,
)
from pypto_moe.kernels.specs import Activation, Format, Routing
from pypto_moe.kernels.tiling.classes import FusionTiling, StripTiling


@pypto.frontend.jit(**jit_options(blocks_in_flight=16, l2_affinity=True))
def moe_fusion(
    hidden_states: per_token(),
    gate_weight: weight(),
    bias: fixed(),
    tid2eid: fixed(),
    input_ids: table(),  # one or two words each, so that int32 and int64 share a compiled kernel
    w13: weight(),
    w13_scale: scales(),
    w2: weight(),
    w2_scale: scales(),
    shared_gate_weight: fixed(),
    topk_weights: per_token(),
    topk_ids: per_token(),
    ffn_res: per_token(),
    router_logits: per_token(),
    dummy_value: fixed(),
    keeps_schedule: bool,
    routing: Routing,
    columns: tuple[int, int],
    format: Format,
    activation: Activation,
    transposed: tuple[bool, ...],  # w13, w2 and, in MXFP8, their scales
    tiling: FusionTiling | StripTiling,
    none_cacheable: bool,
):
    pypto.experimental.set_operation_options(combine_axis=can_combine(gate_weight, w2))
    keep_out_of_l2(none_cacheable, gate_weight, w13, w2)
    num_tokens = hidden_states.shape[0]
    shared = SharedExpert(w13, w13_scale, w2, w2_scale, shared_gate_weight, format, activation, transposed)
    router = Router(bias, tid2eid, input_ids, topk_weights, topk_ids, routing, columns)
    for start in pypto.loop(0, loop_end(num_tokens, dummy_value, keeps_schedule), tiling.block):
        rows = Rows.at(start, tiling.block, num_tokens)
        tile_rows(tiling.cast_rows, hidden_states.shape[1])
        if isinstance(tiling, StripTiling) and tiling.strips > 1:
            logits = pypto.tensor([tiling.block, gate_weight.shape[0]], pypto.DT_FP32)
            for strip in pypto.loop(tiling.strips):
                store_gate_strip(rows, hidden_states, gate_weight, strip, tiling, logits)
            for _ in pypto.loop(1, submit_before_loop=True):
                router.store_from(rows, logits, tiling.logit_rows, given(router_logits))
        else:
            x = rows.load(hidden_states)
            wide_x = to_fp32(x)
            if isinstance(tiling, FusionTiling):
                shared.store(rows, x, wide_x, ffn_res, tiling)
            terms = gate_products(rows, x, wide_x, gate_weight, tiling.gate)
            router.store(rows, terms, tiling.logit_rows, given(router_logits))
