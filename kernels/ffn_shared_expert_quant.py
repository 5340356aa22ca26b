"""The shared expert: a W8A8 SwiGLU network applied to every token."""

import pypto

from pypto_moe.kernels.blocks.ffn import ffn
from pypto_moe.kernels.blocks.linear import Linear
from pypto_moe.kernels.blocks.rows import Rows, tile_rows, to_fp32
from pypto_moe.kernels.jit import fixed, jit_options, loop_end, per_token, weight
from pypto_moe.kernels.specs import W8A8, Activation
from pypto_moe.kernels.tiling.classes import (
    FfnTiling,
)


@pypto.frontend.jit(**jit_options(blocks_in_flight=16, l2_affinity=True))
def ffn_shared_expert_quant(
    hidden_states: per_token(),
    w13: weight(),
    w13_scale: fixed(),
    w2: weight(),
    w2_scale: fixed(),
    ffn_res: per_token(),
    steering: fixed(),
    tiling: FfnTiling,
):
    pypto.experimental.set_operation_options(combine_axis=True)
    num_tokens = hidden_states.shape[0]
    up, down = Linear(W8A8, w13, w13_scale), Linear(W8A8, w2, w2_scale)
    for start in pypto.loop(0, loop_end(num_tokens, steering), tiling.block):
        rows = Rows.at(start, tiling.block, num_tokens)
        tile_rows(tiling.quant_rows, hidden_states.shape[1])
        x = to_fp32(rows.load(hidden_states))
        result = ffn(rows, x, up, Activation(), down, tiling, ffn_res.dtype)
        rows.store(pypto.cast(result, ffn_res.dtype), ffn_res)
