"""`ffn_shared_expert_quant`: the W8A8 shared expert."""

from torch import Tensor

from pypto_moe.interfaces import checks, memory
from pypto_moe.interfaces.library import allow_in_graph, operator
from pypto_moe.interfaces.ops import launches, shared_expert
from pypto_moe.kernels.catalog import SHARED_EXPERT
from pypto_moe.kernels.tiling.problem import Problem, bucket


@operator("ffn_res")
def _ffn_shared_expert_quant(
    hidden_states: Tensor, w13: Tensor, w13_scale: Tensor, w2: Tensor, w2_scale: Tensor, ffn_res: Tensor
) -> None:
    num_tokens, hidden = hidden_states.shape
    if num_tokens == 0:
        return
    tensors = {
        "hidden_states": memory.activation("hidden_states", hidden_states),
        **shared_expert.tensors(w13, w13_scale, w2, w2_scale),
        "ffn_res": memory.dense("ffn_res", ffn_res),
    }
    problem = Problem("ffn_shared_expert_quant", bucket(num_tokens), hidden, 0, w2.shape[0])
    launches.rowwise(SHARED_EXPERT, problem, tensors)


@allow_in_graph
def ffn_shared_expert_quant(
    hidden_states: Tensor, w13: Tensor, w13_scale: Tensor, w2: Tensor, w2_scale: Tensor, ffn_res: Tensor | None = None
) -> Tensor:
    """The SwiGLU network with int8 weights `w13` [H, 2I] and `w2` [I, H], on activations quantised per token."""
    shape = checks.token_matrix("hidden_states", hidden_states, checks.FLOAT16, "H", checks.MAX_WIDTH)
    device = hidden_states.device
    shared_expert.check(w13, w13_scale, w2, w2_scale, shape[1], device)
    result = checks.output("ffn_res", ffn_res, hidden_states.dtype, shape, device)
    _ffn_shared_expert_quant(hidden_states, w13, w13_scale, w2, w2_scale, result, ffn_res is not None)
    return result
