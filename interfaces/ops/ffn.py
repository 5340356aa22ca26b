"""The arguments of an expert's network, which the three ops with an FFN share."""

from typing import Any

from torch import Tensor

from pypto_moe.interfaces import checks, memory
from pypto_moe.kernels.specs import UNQUANTIZED, Activation
from pypto_moe.kernels.tiling.problem import Operands


def check_activation(limit: Any, alpha: Any, beta: Any, name: Any = "swiglu") -> Activation:
    return Activation(
        name=name,
        limit=None if limit is None else checks.real("swiglu_limit", limit),
        alpha=checks.real("swiglu_alpha", alpha),
        beta=checks.real("swiglu_beta", beta),
    )


def check_scale(name: str, scale: Any, shape: tuple[int, ...], weight: Tensor) -> None:
    if weight.element_size() == 1:
        checks.tensor(name, scale, checks.FLOAT, shape, weight.device)
    elif scale is not None:
        raise ValueError(f"{name} must be None with {weight.dtype} weights, got {type(scale).__name__}")


def check_shared(x: Tensor, w13: Any, w13_scale: Any, w2: Any, w2_scale: Any, gate_weight: Any) -> None:
    hidden, device = x.shape[1], x.device
    intermediate, _ = checks.tensor("w2", w2, (*checks.INT8, x.dtype), ("I", hidden), device)
    checks.size("w2", "rows", intermediate, checks.MAX_WIDTH)
    checks.tensor("w13", w13, (w2.dtype,), (hidden, 2 * intermediate), device)
    check_scale("w13_scale", w13_scale, (2 * intermediate,), w13)
    check_scale("w2_scale", w2_scale, (hidden,), w2)
    if gate_weight is not None:
        is_vector = isinstance(gate_weight, Tensor) and gate_weight.dim() == 1
        checks.tensor("shared_gate_weight", gate_weight, checks.FLOAT, (hidden,) if is_vector else (1, hidden), device)


def shared_launch(
    w13: Tensor, w13_scale: Tensor | None, w2: Tensor, w2_scale: Tensor | None, gate_weight: Tensor | None
) -> tuple[dict[str, Tensor | None], tuple[bool, bool]]:
    """A shared expert's tensors for a kernel, and that kernel's option `transposed`."""
    up, is_up_transposed = memory.stored_weight("w13", w13)
    down, is_down_transposed = memory.stored_weight("w2", w2)
    tensors = {
        "w13": up,
        "w13_scale": memory.row("w13_scale", w13_scale),
        "w2": down,
        "w2_scale": memory.row("w2_scale", w2_scale),
        "shared_gate_weight": None
        if gate_weight is None
        else memory.dense("shared_gate_weight", gate_weight).view(1, -1),
    }
    return tensors, (is_up_transposed, is_down_transposed)


def shared_operands(w2: Tensor | None, gate: str = "") -> str:
    return gate if w2 is None or w2.element_size() == 1 else Operands(gate, UNQUANTIZED, "swiglu").key
