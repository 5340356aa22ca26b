"""The `Format` of an expert, from its weights' type."""

from typing import Any

import torch
from torch import Tensor

from pypto_moe.interfaces.ops import checks
from pypto_moe.kernels import releases, specs
from pypto_moe.kernels.chips import Chip
from pypto_moe.kernels.releases import Release
from pypto_moe.kernels.specs import Format

MX_SCALES = (torch.uint8, torch.float8_e8m0fnu)
# For each type of weight, its format with quantised activations and without.
FORMATS = {
    torch.int8: (specs.W8A8, specs.W8A16),
    torch.float8_e4m3fn: (specs.FP8, specs.FP8_A16),
    **dict.fromkeys(checks.FLOAT16, (specs.UNQUANTIZED, specs.UNQUANTIZED)),
}


def format_of(dtype: torch.dtype, quantizes_activations: bool = True) -> Format:
    return FORMATS[dtype][not quantizes_activations]


def shared_format_of(dtype: torch.dtype, mx_round_up: bool = False) -> Format:
    """In a shared expert, fp8 weights are MXFP8."""
    if dtype != torch.float8_e4m3fn:
        return format_of(dtype)
    return specs.MXFP8_ROUNDED_UP if mx_round_up else specs.MXFP8


def has_mx(chip: Chip) -> bool:
    return chip.has_fp8 and releases.installed() >= Release.CANN_9_1


def require_support(format: Format, chip: Chip) -> None:
    if format.weight is specs.Number.MXFP8 and not has_mx(chip):
        raise ValueError(
            f"An MXFP8 shared expert needs an Ascend 950 and the PyPTO of CANN 9.1 or later, got an Ascend {chip} and "
            f"PyPTO {releases.installed()}. For CPU tensors, PYPTO_MOE_SOC=950 chooses the chip."
        )


def has_scales(weight: Tensor) -> bool:
    return weight.dtype in FORMATS and format_of(weight.dtype).weight is not specs.Number.FLOAT16


def check_scale(name: str, scale: Any, weight: Tensor, format: Format) -> None:
    if shape := format.scale_shape(*weight.shape):
        checks.tensor(
            name, scale, MX_SCALES if format.weight is specs.Number.MXFP8 else checks.FLOAT, shape, weight.device
        )
    elif scale is not None:
        raise ValueError(f"{name} must be None with {weight.dtype} weights, got {type(scale).__name__}")
