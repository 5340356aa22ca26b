"""The shared expert: a SwiGLU network applied to every token."""

import pypto

from pypto_moe.kernels.blocks.rows import Rows, tile_rows, to_fp32
from pypto_moe.kernels.blocks.shared_expert import SharedExpert
from pypto_moe.kernels.jit import can_combine, fixed, jit_options, keep_out_of_l2, loop_end, per_token, scales, weight
from pypto_moe.kernels.specs import Activation, Format
from pypto_moe.kernels.tiling.classes import FfnTiling


@pypto.frontend.jit(**jit_options(blocks_in_flight=16, l2_affinity=True))
def ffn_shared_expert_quant(
    hidden_states: per_token(),
    w13: weight(),
    w13_scale: scales(),
    w2: weight(),
    w2_scale: scales(),
    shared_gate_weight: fixed(),
    ffn_res: per_token(),
    dummy_value: fixed(),
    keeps_schedule: bool,
    format: Format,
    activation: Activation,
    transposed: tuple[bool, ...],  # w13, w2 and, in MXFP8, their scales
    tiling: FfnTiling,
    none_cacheable: bool,
):
    pypto.experimental.set_operation_options(combine_axis=can_combine(w2))
    keep_out_of_l2(none_cacheable, w13, w2)
    num_tokens = hidden_states.shape[0]
    shared = SharedExpert(w13, w13_scale, w2, w2_scale, shared_gate_weight, format, activation, transposed)
    for start in pypto.loop(0, loop_end(num_tokens, dummy_value, keeps_schedule), tiling.block):
        rows = Rows.at(start, tiling.block, num_tokens)
        tile_rows(tiling.quant_rows, hidden_states.shape[1])
        x = rows.load(hidden_states)
        shared.store(rows, x, to_fp32(x), ffn_res, tiling)
