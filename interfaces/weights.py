"""Preparing weights, once, before serving."""

import torch
from torch import Tensor

from pypto_moe.interfaces import checks
from pypto_moe.interfaces.runtime import npu, over_reads
from pypto_moe.interfaces.runtime.layout import fits_nz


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
    if not npu.holds(weight):
        return weight.contiguous()
    weight = npu.as_nd(weight)
    return npu.nz_copy(weight) if fits_nz(weight) else over_reads.roomy_weight(weight.contiguous())


def pack_int4(weight: Tensor, scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The `w`, `scale` and `bias` with which `grouped_matmul_finalize_routing` computes x @ (weight * scale).

    `weight` is int8 [e, k, n] with values from -8 to 7. `scale` is fp32: [e, n], or [e, k groups, n].
    """
    experts, depth, width = checks.tensor("weight", weight, checks.INT8, ("e", "k", "n"), None)
    per_channel = isinstance(scale, Tensor) and scale.dim() == 2
    checks.tensor(
        "scale", scale, checks.FP32, (experts, width) if per_channel else (experts, "k groups", width), weight.device
    )
    scale = scale[:, None] if per_channel else scale
    if weight.numel() == 0 or width % 8 or scale.shape[1] == 0 or depth % scale.shape[1]:
        raise ValueError(
            f"weight must have n in multiples of 8 and k in multiples of the {scale.shape[1]} groups, "
            f"got {list(weight.shape)}"
        )
    if weight.min() < -8 or weight.max() > 7:
        raise ValueError(f"weight must hold values from -8 to 7, got {weight.min().item()} to {weight.max().item()}")
    packed = ((weight[..., 0::2] & 15) | (weight[..., 1::2] << 4)).contiguous().view(torch.int32)
    column_sums = weight.unflatten(1, (scale.shape[1], -1)).sum(2, dtype=torch.int32)
    return packed, scale.contiguous().view(torch.int32).long() & 0xFFFFFFFF, 8 * (column_sums * scale).sum(1)
