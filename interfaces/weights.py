"""Preparing weights, once, before serving."""

import torch
from torch import Tensor

from pypto_moe.interfaces.runtime import npu
from pypto_moe.interfaces.runtime.cpu import fits_nz


def _check_matrices(weight: Tensor) -> None:
    if not isinstance(weight, Tensor):
        raise TypeError(f"weight must be a torch.Tensor, got {type(weight).__name__}")
    if weight.dim() < 2 or 0 in weight.shape[-2:]:
        raise ValueError(f"weight must have shape [..., in, out], got {list(weight.shape)}")


def quantize_per_channel(weight: Tensor) -> tuple[Tensor, Tensor]:
    """A float weight [..., in, out] as int8, and the fp32 scale [..., out] of each output channel."""
    _check_matrices(weight)
    if not weight.is_floating_point():
        raise TypeError(f"weight must have a floating-point dtype, got {weight.dtype}")
    matrices = weight.detach().reshape(-1, *weight.shape[-2:])
    quantized = torch.empty(matrices.shape, dtype=torch.int8, device=weight.device)
    scales = torch.empty(len(matrices), weight.shape[-1], dtype=torch.float32, device=weight.device)
    for index, matrix in enumerate(matrices):  # one fp32 copy at a time
        wide = matrix.float()
        peak = wide.abs().amax(dim=0)
        scales[index] = torch.where(peak == 0, 1.0, (peak / 127).clamp(min=torch.finfo(torch.float32).tiny))
        quantized[index] = (wide / scales[index]).round()
    if not scales.isfinite().all():
        raise ValueError("weight must be finite, got NaN or Inf")
    return quantized.view(weight.shape), scales.view(*weight.shape[:-2], weight.shape[-1])


def to_nz(weight: Tensor) -> Tensor:
    """The weight in the layout that the cube cores load fastest: FRACTAL_NZ on an NPU.

    It stays row-major on the CPU, and where PyPTO has no NZ for its shape or type.
    """
    _check_matrices(weight)
    weight = weight.contiguous()
    if not npu.holds(weight) or not fits_nz(weight):
        return weight
    npu.backend().npu.config.allow_internal_format = True  # otherwise the cast silently does nothing
    return npu.backend().npu_format_cast(weight, npu.FORMAT_NZ)
