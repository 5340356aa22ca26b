"""The arguments of an expert's network, which the ops with an FFN share."""

from typing import Any

from torch import Tensor

from pypto_moe.interfaces.ops import checks, strides
from pypto_moe.interfaces.ops.formats import check_scale, format_of
from pypto_moe.interfaces.ops.library import flatten, unflatten
from pypto_moe.kernels.specs import ACTIVATION_NUMBERS, W8A8, Activation
from pypto_moe.kernels.tiling.problem import Operands

# No code reads these then, and other values would only make the kernel compile again.
NO_SHARED_EXPERT = {"format": W8A8, "activation": Activation(), "transposed": (False, False)}


@checks.remembered
def check_activation(**keywords: Any) -> str:
    """The activation that an op's keywords name, as its operator takes it."""
    numbers: dict[str, Any] = {
        name: checks.real(name, keywords[name])
        for name, default in ACTIVATION_NUMBERS.items()
        if name in keywords and not (keywords[name] is None and default is None)
    }
    return flatten(Activation.from_keywords(**keywords | numbers))


def check_shared(
    x: Tensor, w13: Any, w13_scale: Any, w2: Any, w2_scale: Any, gate_weight: Any, activation: str
) -> None:
    hidden, device = x.shape[1], x.device
    intermediate, _ = checks.tensor("w2", w2, (*checks.INT8, x.dtype), ("I", hidden), device)
    checks.size("w2", "rows", intermediate, checks.MAX_WIDTH)
    checks.tensor("w13", w13, (w2.dtype,), (hidden, unflatten(Activation, activation).up_width(intermediate)), device)
    check_scale("w13_scale", w13_scale, w13)
    check_scale("w2_scale", w2_scale, w2)
    if gate_weight is not None:
        is_vector = isinstance(gate_weight, Tensor) and gate_weight.dim() == 1
        checks.tensor("shared_gate_weight", gate_weight, checks.FLOAT, (hidden,) if is_vector else (1, hidden), device)


def shared_launch(
    w13: Tensor, w13_scale: Tensor | None, w2: Tensor, w2_scale: Tensor | None, gate: Tensor | None, activation: str
) -> tuple[dict[str, Tensor | None], dict[str, Any]]:
    """A shared expert's tensors and options for a kernel."""
    up, is_up_transposed = strides.stored_weight("w13", w13)
    down, is_down_transposed = strides.stored_weight("w2", w2)
    tensors = {
        "w13": up,
        "w13_scale": strides.row("w13_scale", w13_scale),
        "w2": down,
        "w2_scale": strides.row("w2_scale", w2_scale),
        "shared_gate_weight": None if gate is None else strides.dense("shared_gate_weight", gate).view(1, -1),
    }
    options = {"format": format_of(w2.dtype), "activation": unflatten(Activation, activation)}
    return tensors, options | {"transposed": (is_up_transposed, is_down_transposed)}


def shared_operands(options: dict[str, Any], gate: str = "") -> str:
    """The key of its tilings. Every activation takes those of SwiGLU."""
    return gate if options["format"] is W8A8 else Operands(gate, options["format"], "swiglu").key
