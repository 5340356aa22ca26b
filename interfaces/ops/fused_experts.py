"""`fused_experts`: dispatch, both matmuls, activation and weighted combine of the routed experts."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from pypto_moe.interfaces.ops import checks, experts, ffn, fixed_experts, launches, planned_experts, strides
from pypto_moe.interfaces.ops.arguments import ROUTED_EXPERTS, documented
from pypto_moe.interfaces.ops.library import allow_in_graph, operator
from pypto_moe.interfaces.runtime import dispatch
from pypto_moe.interfaces.runtime.launch import Launch
from pypto_moe.kernels.catalog import MASK_TO_MAP
from pypto_moe.kernels.specs import Routing, takes_activation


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
) -> Iterator[Launch]:
    if hidden_states.shape[0] == 0:
        return
    x, known = strides.activation("hidden_states", hidden_states), experts.known_ids(w2, expert_map, expert_mask)
    stacks = experts.Stacks.of(w13, w13_scale, w13_smooth_scale, w2, w2_scale, w2_smooth_scale, activation, quantize)
    if dispatch.sees_values(x):
        experts.check_table_values(expert_map, expert_mask, stacks.num_experts)
        checks.values_within("topk_ids", topk_ids, -1, known - 1)
    routes = {
        "topk_ids": strides.activation("topk_ids", topk_ids).int(),
        "topk_weights": strides.activation("topk_weights", topk_weights).float(),
        "expert_map": strides.row("expert_map", expert_map),
    }
    if (mask := strides.row("expert_mask", expert_mask)) is not None:
        routes["expert_map"] = table = torch.empty_like(mask)
        yield Launch(MASK_TO_MAP, {"mask": mask.view(-1, 1), "expert_map": table.view(-1, 1)}, {})
    if len(x) <= fixed_experts.MOST_TOKENS_ALONE and fixed_experts.serves(x, stacks, known):
        launch = fixed_experts.launch(x, stacks, Routing(top_k=topk_ids.shape[1]), routes, out)
        if launches.can_run(launch):
            yield launch
            return
    yield from planned_experts.launches(x, stacks, routes, out)


@checks.remembered
def _check_inputs(hidden_states: Tensor, topk_weights: Tensor, topk_ids: Tensor, *of_experts: Any) -> bool:
    """Returns whether activations are quantised."""
    num_tokens, _ = checks.token_matrix("hidden_states", hidden_states, checks.FLOAT16, "H", checks.MAX_WIDTH)
    quantize, device = experts.check_experts(hidden_states, *of_experts), hidden_states.device
    _, top_k = checks.tensor("topk_ids", topk_ids, checks.INDEX, (num_tokens, "K"), device)
    checks.size("topk_ids", "columns", top_k, experts.MAX_SLOTS)
    checks.tensor("topk_weights", topk_weights, checks.FLOAT, (num_tokens, top_k), device)
    return quantize


@documented(
    **ROUTED_EXPERTS,
    topk_weights="""fp32 [T, K]: the weight of each of a token's K slots. bf16 and fp16 are cast first, on their
        device.""",
    topk_ids="""int32 [T, K]: the global id of each slot's expert. An id that is -1 or not local adds nothing. int64 is
        cast first, on its device.""",
)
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
    """The routed experts: for each token, the weighted sum of its local experts' results.

    Returns:
        The sums, [T, H] in the type of `hidden_states`.
    """
    layers = w13, w13_scale, w13_smooth_scale, w2, w2_scale, w2_smooth_scale
    spec, routes, tables = ffn.check_activation(**activation), (topk_weights, topk_ids), (expert_map, expert_mask)
    quantize = _check_inputs(hidden_states, *routes, *layers, *tables, spec, quantize_activations)
    out = hidden_states.new_empty(*hidden_states.shape)
    return _fused_experts(hidden_states, *layers, *routes, *tables, out, spec, quantize, False)[0]
