"""The `Format` of an expert, from its weights' type."""

from typing import Any

import torch
from torch import Tensor

from pypto_moe.interfaces.ops import checks
from pypto_moe.kernels import specs
from pypto_moe.kernels.specs import Format

# For each type of weight, its format with quantised activations and without.
FORMATS = {
    torch.int8: (specs.W8A8, specs.W8A16),
    torch.float8_e4m3fn: (specs.FP8, specs.FP8_A16),
    **dict.fromkeys(checks.FLOAT16, (specs.UNQUANTIZED, specs.UNQUANTIZED)),
}


def format_of(dtype: torch.dtype, quantizes_activations: bool = True) -> Format:
    return FORMATS[dtype][not quantizes_activations]


def has_scales(weight: Tensor) -> bool:
    return weight.dtype in FORMATS and format_of(weight.dtype).weight is not specs.Number.FLOAT16


def check_scale(name: str, scale: Any, weight: Tensor) -> None:
    if shape := format_of(weight.dtype).scale_shape(*weight.shape):
        checks.tensor(name, scale, checks.FLOAT, shape, weight.device)
    elif scale is not None:
        raise ValueError(f"{name} must be None with {weight.dtype} weights, got {type(scale).__name__}")
