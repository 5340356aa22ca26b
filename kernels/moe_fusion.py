"""Gate, expert selection and shared expert in one launch.

Routing and the FFN share only their input, so the scheduler runs them side by side.
"""

import pypto

from pypto_moe.kernels.blocks.ffn import ffn
from pypto_moe.kernels.blocks.linear import Linear
from pypto_moe.kernels.blocks.matmul import gate_products
from pypto_moe.kernels.blocks.router import store_routes
from pypto_moe.kernels.blocks.rows import Rows, tile_rows, to_fp32
from pypto_moe.kernels.jit import fixed, jit_options, loop_end, per_token, weight
from pypto_moe.kernels.specs import W8A8, Activation, Routing
from pypto_moe.kernels.tiling.classes import (
    FusionTiling,
)


@pypto.frontend.jit(**jit_options(blocks_in_flight=16, l2_affinity=True))
def moe_fusion(
    hidden_states: per_token(),
    gate_weight: fixed(),
    bias: fixed(),
    w13: weight(),
    w13_scale: fixed(),
    w2: weight(),
    w2_scale: fixed(),
    topk_weights: per_token(),
    topk_ids: per_token(),
    ffn_res: per_token(),
    steering: fixed(),
    routing: Routing,
    columns: tuple[int, int],
    tiling: FusionTiling,
):
    pypto.experimental.set_operation_options(combine_axis=True)
    num_tokens = hidden_states.shape[0]
    up, down = Linear(W8A8, w13, w13_scale), Linear(W8A8, w2, w2_scale)
    for start in pypto.loop(0, loop_end(num_tokens, steering), tiling.block):
        rows = Rows.at(start, tiling.block, num_tokens)
        tile_rows(tiling.quant_rows, hidden_states.shape[1])
        x = rows.load(hidden_states)
        wide_x = to_fp32(x)

        result = ffn(rows, wide_x, up, Activation(), down, tiling, ffn_res.dtype)
        rows.store(pypto.cast(result, ffn_res.dtype), ffn_res)

        terms = gate_products(rows, x, wide_x, gate_weight, tiling.gate)
        store_routes(rows, terms, bias, topk_weights, topk_ids, routing, columns, tiling.logit_rows)
