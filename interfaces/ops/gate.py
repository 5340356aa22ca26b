"""`gate`: the router's matmul."""

from collections.abc import Iterator

import torch
from torch import Tensor

from pypto_moe.interfaces.ops import checks, launches, router, strides
from pypto_moe.interfaces.ops.arguments import documented
from pypto_moe.interfaces.ops.library import allow_in_graph, operator
from pypto_moe.interfaces.runtime.launch import Launch
from pypto_moe.kernels.catalog import GATE
from pypto_moe.kernels.tiling.problem import Operands


@operator("router_logits_out")
def _gate(hidden_states: Tensor, gate_weight: Tensor, router_logits_out: Tensor) -> Iterator[Launch]:
    num_tokens, hidden = hidden_states.shape
    if num_tokens == 0:
        return
    tensors = {
        "hidden_states": strides.activation("hidden_states", hidden_states),
        "gate_weight": router.stored_gate(gate_weight, hidden_states),
        "router_logits": strides.dense("router_logits_out", router_logits_out),
    }
    operands = Operands(router.gate_operands(hidden_states, gate_weight))
    yield launches.rowwise(GATE, (hidden, gate_weight.shape[0], 0, operands), tensors)


@documented(hidden_states="bf16, fp16 or fp32 [T, H]: T tokens of hidden size H.")
@allow_in_graph
def gate(hidden_states: Tensor, gate_weight: Tensor, router_logits_out: Tensor | None = None) -> Tensor:
    """The router's matmul: each token's logit for each expert.

    Returns:
        The logits, fp32 [T, E].
    """
    num_tokens, hidden = checks.token_matrix("hidden_states", hidden_states, checks.FLOAT, "H", checks.MAX_WIDTH)
    device = hidden_states.device
    num_experts = router.check_gate_weight(gate_weight, hidden, device)
    logits = checks.output("router_logits_out", router_logits_out, torch.float32, (num_tokens, num_experts), device)
    return _gate(hidden_states, gate_weight, logits, router_logits_out is not None)[0]
