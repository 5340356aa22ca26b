"""`ffn_shared_expert_quant`: the shared expert."""

from typing import Any

from torch import Tensor

from pypto_moe.interfaces import checks, memory
from pypto_moe.interfaces.library import allow_in_graph, flatten, operator, unflatten
from pypto_moe.interfaces.ops import ffn, launches
from pypto_moe.kernels.catalog import SHARED_EXPERT
from pypto_moe.kernels.specs import Activation
from pypto_moe.kernels.tiling.problem import Problem, bucket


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
) -> None:
    num_tokens, hidden = hidden_states.shape
    if num_tokens == 0:
        return
    tensors, transposed = ffn.shared_launch(w13, w13_scale, w2, w2_scale, shared_gate_weight)
    tensors["hidden_states"] = memory.activation("hidden_states", hidden_states)
    tensors["ffn_res"] = memory.dense("ffn_res", ffn_res)
    problem = Problem(SHARED_EXPERT.name, bucket(num_tokens), hidden, 0, w2.shape[0], ffn.shared_operands(w2))
    launches.rowwise(
        SHARED_EXPERT, problem, tensors, activation=unflatten(Activation, activation), transposed=transposed
    )


@checks.remembered
def _check_inputs(
    hidden_states: Tensor, limit: Any, alpha: Any, beta: Any, *weights: Any
) -> tuple[tuple[int, int], str]:
    """Returns the output's shape, and the activation."""
    shape = checks.token_matrix("hidden_states", hidden_states, checks.FLOAT16, "H", checks.MAX_WIDTH)
    ffn.check_shared(hidden_states, *weights)
    return shape, flatten(ffn.check_activation(limit, alpha, beta))


@allow_in_graph
def ffn_shared_expert_quant(
    hidden_states: Tensor,
    w13: Tensor,
    w13_scale: Tensor | None,
    w2: Tensor,
    w2_scale: Tensor | None,
    ffn_res: Tensor | None = None,
    *,
    swiglu_limit: float | None = None,
    swiglu_alpha: float = 1.0,
    swiglu_beta: float = 0.0,
    shared_gate_weight: Tensor | None = None,
) -> Tensor:
    """The SwiGLU network with `w13` [H, 2I] and `w2` [I, H]: W8A8 if they are int8, and otherwise in 16 bits."""
    weights = w13, w13_scale, w2, w2_scale, shared_gate_weight
    shape, activation = _check_inputs(hidden_states, swiglu_limit, swiglu_alpha, swiglu_beta, *weights)
    result = checks.output("ffn_res", ffn_res, hidden_states.dtype, shape, hidden_states.device)
    return _ffn_shared_expert_quant(hidden_states, *weights, result, activation, ffn_res is not None)[0]
