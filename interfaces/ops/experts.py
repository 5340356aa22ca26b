"""The routed experts' arguments, which `fused_experts` and `moe_layer` share."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from pypto_moe.interfaces.ops import checks, strides
from pypto_moe.interfaces.ops.formats import check_scale, format_of, has_scales
from pypto_moe.interfaces.ops.library import unflatten
from pypto_moe.interfaces.runtime import targets
from pypto_moe.kernels import specs
from pypto_moe.kernels.specs import Activation, Format
from pypto_moe.kernels.tiling.problem import Operands

MAX_SLOTS = 32
MAX_GLOBAL_EXPERTS = 2048


def check_experts(
    hidden_states: Tensor,
    w13: Tensor,
    w13_scale: Tensor | None,
    w13_smooth_scale: Tensor | None,
    w2: Tensor,
    w2_scale: Tensor | None,
    w2_smooth_scale: Tensor | None,
    expert_map: Tensor | None,
    expert_mask: Tensor | None,
    activation: str,
    quantize_activations: bool,
) -> bool:
    """Returns whether activations are quantised."""
    hidden, device = hidden_states.shape[1], hidden_states.device
    num_experts, intermediate, _ = checks.tensor(
        "w2", w2, (torch.int8, torch.float8_e4m3fn, hidden_states.dtype), ("local E", "I", hidden), device
    )
    checks.size("w2", "experts", num_experts, checks.MAX_EXPERTS)
    checks.size("w2", "rows", intermediate, checks.MAX_WIDTH)
    up_width = unflatten(Activation, activation).up_width(intermediate)
    checks.tensor("w13", w13, (w2.dtype,), (num_experts, hidden, up_width), device)
    check_scale("w13_scale", w13_scale, w13, format_of(w2.dtype))
    check_scale("w2_scale", w2_scale, w2, format_of(w2.dtype))

    quantize = checks.flag("quantize_activations", quantize_activations) and has_scales(w2)
    for name, smooth, width in (
        ("w13_smooth_scale", w13_smooth_scale, hidden),
        ("w2_smooth_scale", w2_smooth_scale, intermediate),
    ):
        if smooth is not None:
            checks.tensor(name, smooth, checks.FP32, (num_experts, width), device)
            if not quantize:
                raise ValueError(f"{name} must be None when activations are not quantised, got a tensor")

    if expert_map is not None and expert_mask is not None:
        raise ValueError("expert_mask must be None when expert_map is given, got both")
    for name, table in (("expert_map", expert_map), ("expert_mask", expert_mask)):
        if table is not None:
            checks.size(
                name, "entries", checks.tensor(name, table, checks.INT32, ("E",), device)[0], MAX_GLOBAL_EXPERTS
            )
    return quantize


def check_table_values(expert_map: Tensor | None, expert_mask: Tensor | None, local: int) -> None:
    """This reads the values, so it is only for where `dispatch.sees_values`."""
    if expert_mask is not None:
        checks.values_within("expert_mask", expert_mask, 0, 1)
        if (marked := int(expert_mask.sum())) > local:
            raise ValueError(f"expert_mask must mark at most the {local} local experts, got {marked}")
    elif expert_map is not None:
        checks.values_within("expert_map", expert_map, -1, local - 1)


def known_ids(w2: Tensor, expert_map: Tensor | None, expert_mask: Tensor | None) -> int:
    """How many global ids there are."""
    return next(tensor for tensor in (expert_map, expert_mask, w2) if tensor is not None).shape[0]


def _weight(name: str, weight: Tensor, format: Format) -> tuple[Tensor, bool]:
    """The weight as the kernel takes it, and whether it is transposed."""
    if not format.needs_widening:
        return strides.stored_weight(name, weight, may_be_transposed=format is specs.UNQUANTIZED)
    return strides.dense(name, weight).view(torch.int8), False


class Stacks(NamedTuple):
    """The local experts' layers, as every kernel of routed experts takes them."""

    tensors: dict[str, Any]
    options: dict[str, Any]
    num_experts: int
    intermediate: int

    @classmethod
    def of(
        cls,
        w13: Tensor,
        w13_scale: Tensor | None,
        w13_smooth_scale: Tensor | None,
        w2: Tensor,
        w2_scale: Tensor | None,
        w2_smooth_scale: Tensor | None,
        activation: str,
        quantize: bool,
    ) -> "Stacks":
        format = format_of(w2.dtype, quantize)
        if format is specs.FP8 and not targets.target_chip(w2).has_fp8:
            format = specs.SOFT_FP8
        (up, is_up_transposed), (down, is_down_transposed) = _weight("w13", w13, format), _weight("w2", w2, format)
        tensors = {
            "w13": up,
            "w13_scale": strides.optional("w13_scale", w13_scale),
            "w13_smooth": strides.optional("w13_smooth_scale", w13_smooth_scale),
            "w2": down,
            "w2_scale": strides.optional("w2_scale", w2_scale),
            "w2_smooth": strides.optional("w2_smooth_scale", w2_smooth_scale),
        }
        transposed = is_up_transposed, is_down_transposed
        options = {"format": format, "activation": unflatten(Activation, activation), "transposed": transposed}
        return cls(tensors, options, w2.shape[0], w2.shape[1])

    @property
    def format(self) -> Format:
        return self.options["format"]

    @property
    def operands(self) -> Operands:
        return Operands(None, self.format.tiled_as, self.options["activation"].name)


def result_dtype(hidden_states: torch.dtype) -> torch.dtype:
    """Of an expert's result, which can be too large for fp16 until it is weighted."""
    return torch.bfloat16 if hidden_states == torch.bfloat16 else torch.float32


def unscaled_dtype(format: Format, hidden_states: torch.dtype) -> torch.dtype:
    """Of an expert's last product, before any scale."""
    if format is specs.UNQUANTIZED:
        return result_dtype(hidden_states)
    return torch.int32 if format is specs.W8A8 else torch.float32
