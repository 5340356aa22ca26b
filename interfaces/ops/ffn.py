"""The arguments of an expert's network, which the ops with an FFN share."""

from typing import Any

import torch
from torch import Tensor

from pypto_moe.interfaces.ops import checks, strides
from pypto_moe.interfaces.ops.formats import check_scale, require_support, shared_format_of
from pypto_moe.interfaces.ops.library import flatten, unflatten
from pypto_moe.interfaces.runtime import targets
from pypto_moe.kernels.specs import ACTIVATION_NUMBERS, MX_STEP, MXFP8, W8A8, Activation, Number
from pypto_moe.kernels.tiling.problem import GateOperands, Operands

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
    x: Tensor,
    w13: Any,
    w13_scale: Any,
    w2: Any,
    w2_scale: Any,
    gate_weight: Any,
    activation: str,
    mx_round_up: Any,
    prefix: str = "",
) -> None:
    """`prefix` comes before the four layers' names, in the op's signature."""
    hidden, device = x.shape[1], x.device
    intermediate, _ = checks.tensor(
        f"{prefix}w2", w2, (torch.int8, torch.float8_e4m3fn, x.dtype), ("I", hidden), device
    )
    checks.size(f"{prefix}w2", "rows", intermediate, checks.MAX_WIDTH)
    checks.tensor(
        f"{prefix}w13", w13, (w2.dtype,), (hidden, unflatten(Activation, activation).up_width(intermediate)), device
    )
    format = shared_format_of(w2.dtype)
    if format is MXFP8 and (hidden % MX_STEP or intermediate % MX_STEP):
        raise ValueError(f"{prefix}w2 must have both sizes in multiples of {MX_STEP} in MXFP8, got {list(w2.shape)}")
    if checks.flag("mx_round_up", mx_round_up) and format is not MXFP8:
        raise ValueError(f"mx_round_up must be False with {w2.dtype} weights, got True")
    check_scale(f"{prefix}w13_scale", w13_scale, w13, format)
    check_scale(f"{prefix}w2_scale", w2_scale, w2, format)
    if gate_weight is not None:
        is_vector = isinstance(gate_weight, Tensor) and gate_weight.dim() == 1
        checks.tensor("shared_gate_weight", gate_weight, checks.FLOAT, (hidden,) if is_vector else (1, hidden), device)


def shared_launch(
    w13: Tensor,
    w13_scale: Any,
    w2: Tensor,
    w2_scale: Any,
    gate: Tensor | None,
    activation: str,
    mx_round_up: bool,
    prefix: str = "",
) -> tuple[dict[str, Tensor | None], dict[str, Any]]:
    """A shared expert's tensors and options for a kernel."""
    format = shared_format_of(w2.dtype, mx_round_up)
    up, is_up_transposed = strides.stored_weight(f"{prefix}w13", w13, format is not W8A8)
    down, is_down_transposed = strides.stored_weight(f"{prefix}w2", w2, format is not W8A8)
    transposed: tuple[bool, ...] = is_up_transposed, is_down_transposed
    tensors = {"w13": up, "w2": down, "shared_gate_weight": None}
    if format.weight is Number.MXFP8:
        require_support(format, targets.target_chip(w2))
        for name, scale in (("w13_scale", w13_scale), ("w2_scale", w2_scale)):
            tensors[name], is_transposed = strides.mx_scale(prefix + name, scale)
            transposed += (is_transposed,)
    else:
        tensors["w13_scale"], tensors["w2_scale"] = (
            strides.row(f"{prefix}w13_scale", w13_scale),
            strides.row(f"{prefix}w2_scale", w2_scale),
        )
    if gate is not None:
        tensors["shared_gate_weight"] = strides.dense("shared_gate_weight", gate).view(1, -1)
    return tensors, {"format": format, "activation": unflatten(Activation, activation), "transposed": transposed}


def shared_operands(options: dict[str, Any], gate: GateOperands | None = None) -> Operands:
    format, activation = options["format"], options["activation"].name
    return Operands(gate) if format is W8A8 and activation == "swiglu" else Operands(gate, format.tiled_as, activation)
