"""`ffn_shared_expert_quant`: the shared expert."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from pypto_moe.interfaces.ops import checks, ffn, launches, strides
from pypto_moe.interfaces.ops.arguments import documented
from pypto_moe.interfaces.ops.library import allow_in_graph, operator
from pypto_moe.interfaces.runtime.launch import Launch
from pypto_moe.kernels.catalog import SHARED_EXPERT
from pypto_moe.kernels.specs import takes_activation


@operator("ffn_res")
def _ffn_shared_expert_quant(
    hidden_states: Tensor,
    w13: Tensor,
    w13_scale: Tensor | None,
    w2: Tensor,
    w2_scale: Tensor | None,
    shared_gate_weight: Tensor | None,
    ffn_res: Tensor,
    activation: str,
    mx_round_up: bool,
) -> Iterator[Launch]:
    num_tokens, hidden = hidden_states.shape
    if num_tokens == 0:
        return
    tensors, options = ffn.shared_launch(w13, w13_scale, w2, w2_scale, shared_gate_weight, activation, mx_round_up)
    tensors["hidden_states"] = strides.activation("hidden_states", hidden_states)
    tensors["ffn_res"] = strides.dense("ffn_res", ffn_res)
    sizes = hidden, 0, w2.shape[0], ffn.shared_operands(options)
    yield launches.rowwise(SHARED_EXPERT, sizes, tensors, **options)


@checks.remembered
def _check_inputs(
    hidden_states: Tensor,
    w13: Any,
    w13_scale: Any,
    w2: Any,
    w2_scale: Any,
    gate: Any,
    activation: str,
    mx_round_up: Any,
) -> tuple[int, int]:
    """Returns the output's shape."""
    shape = checks.token_matrix("hidden_states", hidden_states, checks.FLOAT16, "H", checks.MAX_WIDTH)
    ffn.check_shared(hidden_states, w13, w13_scale, w2, w2_scale, gate, activation, mx_round_up)
    return shape


@documented()
@allow_in_graph
@takes_activation
def ffn_shared_expert_quant(
    hidden_states: Tensor,
    w13: Tensor,
    w13_scale: Tensor | None,
    w2: Tensor,
    w2_scale: Tensor | None,
    ffn_res: Tensor | None = None,
    *,
    shared_gate_weight: Tensor | None = None,
    mx_round_up: bool = False,
    **activation: Any,
) -> Tensor:
    """The shared expert: a matmul with `w13`, the activation, and a matmul with `w2`.

    Returns:
        `ffn_res`: [T, H] in the type of `hidden_states`.
    """
    weights, spec = (w13, w13_scale, w2, w2_scale, shared_gate_weight), ffn.check_activation(**activation)
    shape = _check_inputs(hidden_states, *weights, spec, mx_round_up)
    result = checks.output("ffn_res", ffn_res, hidden_states.dtype, shape, hidden_states.device)
    return _ffn_shared_expert_quant(hidden_states, *weights, result, spec, bool(mx_round_up), ffn_res is not None)[0]
