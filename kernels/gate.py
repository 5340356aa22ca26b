"""router_logits = hidden_states @ gate_weight.T, accumulated in fp32."""

import pypto

from pypto_moe.kernels.blocks.matmul import gate_products, total
from pypto_moe.kernels.blocks.rows import Rows, tile_rows, to_fp32
from pypto_moe.kernels.jit import can_combine, fixed, jit_options, keep_out_of_l2, loop_end, per_token, weight
from pypto_moe.kernels.tiling.classes import GateTiling


@pypto.frontend.jit(**jit_options(blocks_in_flight=16))
def gate(
    hidden_states: per_token(),
    gate_weight: weight(),
    router_logits: per_token(),
    dummy_value: fixed(),
    keeps_schedule: bool,
    tiling: GateTiling,
    none_cacheable: bool,
):
    pypto.experimental.set_operation_options(combine_axis=can_combine(gate_weight))
    keep_out_of_l2(none_cacheable, gate_weight)
    num_tokens = hidden_states.shape[0]
    for start in pypto.loop(0, loop_end(num_tokens, dummy_value, keeps_schedule), tiling.block):
        rows = Rows.at(start, tiling.block, num_tokens)
        tile_rows(tiling.cast_rows, hidden_states.shape[1])
        x = rows.load(hidden_states)
        terms = gate_products(rows, x, to_fp32(x), gate_weight, tiling.gate)
        tile_rows(tiling.logit_rows, gate_weight.shape[0])
        rows.store(total(terms), router_logits)
