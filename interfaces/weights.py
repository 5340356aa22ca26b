"""Preparing weights, once, before serving."""

import numpy
import torch
from torch import Tensor

from pypto_moe.interfaces.ops import checks
from pypto_moe.interfaces.ops.formats import check_scale
from pypto_moe.interfaces.ops.strides import reinterpreted
from pypto_moe.interfaces.runtime import npu
from pypto_moe.interfaces.runtime.npu import padding
from pypto_moe.interfaces.runtime.nz import fits_nz
from pypto_moe.kernels.specs import MX_STEP, MXFP8, W8A8

MOST_WIDENED_ELEMENTS = 4 << 20  # H * I


def _require_values(weight: Tensor) -> None:
    if weight.is_meta:
        raise ValueError("weight must hold values, got a tensor on the meta device")


def _check_matrices(weight: Tensor) -> None:
    if not isinstance(weight, Tensor):
        raise TypeError(f"weight must be a torch.Tensor, got {type(weight).__name__}")
    if weight.dim() < 2 or 0 in weight.shape[-2:]:
        raise ValueError(f"weight must have shape [..., in, out], got {list(weight.shape)}")


def quantize_per_channel(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Quantise a weight to int8, with one scale for each output channel.

    Args:
        weight: [..., in, out] of any floating-point type, with finite values.

    Returns:
        The int8 weight [..., in, out], and its fp32 scale [..., out].
    """
    _check_matrices(weight)
    if not weight.is_floating_point():
        raise TypeError(f"weight must have a floating-point dtype, got {weight.dtype}")
    _require_values(weight)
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


def quantize_mx(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Quantise a shared expert's weight to MXFP8.

    Args:
        weight: bf16, fp16, fp32 or fp64 [in, out], with finite values. `in` is a multiple of 64.

    Returns:
        The float8_e4m3fn values [in, out], and their scale: the uint8 exponents [in / 64, out, 2] of
        each block of 32 rows.
    """
    rows, columns = checks.tensor("weight", weight, (*checks.FLOAT, torch.float64), ("in", "out"), None)
    if rows % MX_STEP or weight.numel() == 0:
        raise ValueError(f"weight must have a multiple of {MX_STEP} rows, got shape {list(weight.shape)}")
    _require_values(weight)
    blocks = weight.detach().float().reshape(-1, MX_STEP // 2, columns)
    if not blocks.isfinite().all():
        raise ValueError("weight must be finite, got NaN or Inf")
    codes = ((blocks.abs().amax(1, keepdim=True).view(torch.int32) >> 23) - 8).clamp(min=0)  # 448 is 1.75 * 2 ** 8
    inverse = ((254 - codes) << 23).view(torch.float32)
    values = (blocks * inverse).clamp(-448, 448).to(torch.float8_e4m3fn)
    return values.view(rows, columns), codes.to(torch.uint8).view(-1, 2, columns).mT.contiguous()


def _row_major(weight: Tensor) -> Tensor:
    """An NZ weight's values as ND. It may be the `.mT` of the tensor that was converted."""
    if not npu.holds(weight):
        return weight
    return npu.as_nd(weight.mT).mT if weight.mT.is_contiguous() and not weight.is_contiguous() else npu.as_nd(weight)


def _factors(scale: Tensor, weight: Tensor) -> Tensor:
    """The checked scale as fp32 [..., blocks of rows, 1, out]."""
    is_mx = weight.dtype == torch.float8_e4m3fn and getattr(scale, "dtype", None) not in checks.FLOAT
    if is_mx and (weight.dim() != 2 or len(weight) % MX_STEP):
        raise ValueError(f"an MXFP8 weight must be [in, out] with in a multiple of {MX_STEP}, got {list(weight.shape)}")
    check_scale("scale", scale, weight, MXFP8 if is_mx else W8A8)
    if not is_mx:
        return scale.detach().float()[..., None, None, :]
    codes = scale.view(torch.uint8).mT.flatten(0, 1).int()[:, None]
    return torch.where(codes == 255, torch.nan, (codes << 23).clamp(min=1 << 22).view(torch.float32))  # 0 is 2 ** -127


def dequantize(weight: Tensor, scale: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Undo `quantize_per_channel` or `quantize_mx`.

    Args:
        weight: int8 or float8_e4m3fn [..., in, out], in any layout that the ops read, NZ included.
        scale: fp32, bf16 or fp16 [..., out], or for MXFP8 the exponents [in / 64, out, 2].
        dtype: bf16, fp16 or fp32: that of the hidden states that the result will multiply.

    Returns:
        The weight [..., in, out] in `dtype`, laid out as `to_nz` would give it.
    """
    _check_matrices(weight)
    checks.tensor("weight", weight, (torch.int8, torch.float8_e4m3fn), weight.shape, None)
    checks.one_of("dtype", dtype, checks.FLOAT)
    _require_values(weight)
    factors, values = _factors(scale, weight), _row_major(weight.detach())
    wide = torch.empty(weight.shape, dtype=dtype, device=weight.device)
    for index in numpy.ndindex(weight.shape[:-2]):  # one fp32 copy at a time
        blocks, scales = values[index].float().unflatten(0, (factors.shape[-3], -1)), factors[index]
        wide[index] = (blocks * scales).flatten(0, 1)
        if (wide[index].view_as(blocks).isinf() & scales.isfinite()).any():
            peak = (blocks.cpu().double() * scales.cpu()).nan_to_num(posinf=0, neginf=0).abs().max()
            raise ValueError(f"dtype must hold the weight, but {peak:g} overflows {dtype}")
    return to_nz(wide)


def widening_pays(hidden: int, intermediate: int) -> bool:
    """Whether a W8A8 shared expert of this size is likely faster at decode as the 16-bit result of `dequantize`.

    That spares two of five stages, and doubles the bytes to load. docs/performance.md shows where the two meet.

    Args:
        hidden: H, the hidden size.
        intermediate: I, the shared expert's intermediate size on this rank.

    Returns:
        True if the 16-bit weights are likely faster.
    """
    return hidden * intermediate <= MOST_WIDENED_ELEMENTS


def to_nz(weight: Tensor) -> Tensor:
    """Put a weight into the layout that the cube cores load fastest.

    Args:
        weight: [..., in, out] of any type. It may be any view, slice or reshape.

    Returns:
        The same values, shape and type. On an NPU, that is a copy in FRACTAL_NZ. The result stays
        row-major (ND) on the CPU, and if PyPTO cannot read NZ of that shape or type: see docs/api.md.
    """
    _check_matrices(weight)
    if not npu.holds(weight):
        return padding.roomy_weight(weight.contiguous())
    weight = npu.as_nd(weight)
    return npu.nz_copy(weight) if fits_nz(weight) else padding.roomy_weight(weight.contiguous())


def pack_int4(weight: Tensor, scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Pack int4 weights for `grouped_matmul_finalize_routing`, in torch_npu's layout for A8W4.

    Args:
        weight: int8 [e, k, n] with values from -8 to 7: the weights of e experts. n is a multiple of 8.
        scale: fp32 [e, n]: the scale of each column. Or [e, k-groups, n], with one for each of several
            equal groups of rows.

    Returns:
        `(w, scale, bias)`, with which the op computes x @ (weight * scale): int32 [e, k, n / 8],
        int64 [e, k-groups, n] and fp32 [e, n].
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
    _require_values(weight)
    if weight.min() < -8 or weight.max() > 7:
        raise ValueError(f"weight must hold values from -8 to 7, got {weight.min().item()} to {weight.max().item()}")
    packed = reinterpreted(((weight[..., 0::2] & 15) | (weight[..., 1::2] << 4)).contiguous(), torch.int32)
    column_sums = weight.unflatten(1, (scale.shape[1], -1)).sum(2, dtype=torch.int32)
    return packed, scale.contiguous().view(torch.int32).long() & 0xFFFFFFFF, 8 * (column_sums * scale).sum(1)


def repack_int4(w: Tensor, scale: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """Convert A8W4 weights from torch_npu's layout into the one that runs fastest here. `offset` stays as it is.

    Each byte of the new `w` is the int8 16 * high + low + 8, with `low` from column j and `high` from column j + n / 2.
    The new scale is plain fp32, and the new bias also has the share of the 8 that torch_npu takes from x.

    Args:
        w: int32 [e, k, n / 8]: the weights of e experts, eight signed nibbles in each element.
        scale: int64 [e, k-groups, n]: their scales, with fp32 bits in the low half.
        bias: fp32 [e, n], or None: the `bias` that `grouped_matmul_finalize_routing` takes with that `w`.

    Returns:
        `(w, scale, bias)`: uint8 [e, k, n / 2], fp32 [e, k-groups, n] and fp32 [e, n]. Use all three,
        even if `bias` was None.
    """
    experts, depth, words = checks.tensor("w", w, (torch.int32,), ("e", "k", "n / 8"), None)
    width = 8 * words
    _, groups, _ = checks.tensor("scale", scale, (torch.int64,), (experts, "k groups", width), w.device)
    if bias is not None:
        checks.tensor("bias", bias, checks.FP32, (experts, width), w.device)
    if w.numel() == 0 or groups == 0 or depth % groups:
        raise ValueError(
            f"w must not be empty, and must have k in multiples of the {groups} groups, got {list(w.shape)}"
        )
    scales = scale.contiguous().view(torch.float32)[..., ::2].contiguous()
    repacked = padding.roomy_weight(w.new_empty(experts, depth, width // 2, dtype=torch.int8), groups)
    column_sums = w.new_empty(scales.shape)
    for index, matrix in enumerate(w):  # one unpacked copy at a time
        pairs = reinterpreted(matrix.contiguous(), torch.int8)
        values = torch.stack([((pairs & 15) ^ 8) - 8, pairs >> 4], -1).flatten(1)
        low, high = values.chunk(2, 1)
        repacked[index] = 16 * high + (low + 8)
        column_sums[index] = values.unflatten(0, (groups, -1)).sum(1, dtype=torch.int32)
    shift = 8 * (column_sums * scales).sum(1)
    return repacked.view(torch.uint8), scales, -shift if bias is None else bias - shift
