"""Each token's top-k experts and their weights, from router logits."""

import pypto

from pypto_moe.kernels.blocks.router import Router
from pypto_moe.kernels.blocks.rows import Rows
from pypto_moe.kernels.jit import fixed, jit_options, loop_end, per_token, table
from pypto_moe.kernels.specs import Routing
from pypto_moe.kernels.tiling.classes import RouterTiling


@pypto.frontend.jit(**jit_options(blocks_in_flight=128))
def select_experts(
    router_logits: per_token(),
    bias: fixed(),
    tid2eid: fixed(),
    input_ids: table(),  # one or two words each, so that int32 and int64 share a compiled kernel
    topk_weights: per_token(),
    topk_ids: per_token(),
    dummy_value: fixed(),
    keeps_schedule: bool,
    routing: Routing,
    columns: tuple[int, int],
    tiling: RouterTiling,
):
    pypto.experimental.set_operation_options(combine_axis=router_logits.shape[1] > 1)  # see `can_combine`
    num_tokens = router_logits.shape[0]
    router = Router(bias, tid2eid, input_ids, topk_weights, topk_ids, routing, columns)
    for start in pypto.loop(0, loop_end(num_tokens, dummy_value, keeps_schedule), tiling.block):
        rows = Rows.at(start, tiling.block, num_tokens)
        router.store(rows, [rows.load(router_logits)], tiling.block, None)
