"""Checks of strides and layouts. PyPTO sees only a pointer and a shape, and would misread anything else."""

import torch

from pypto_moe.interfaces.runtime import npu
from pypto_moe.interfaces.runtime.nz import fits_nz


def _require_row_major(name: str, tensor: torch.Tensor) -> None:
    if npu.holds(tensor) and (layout := npu.storage_format(tensor)) not in npu.ROW_MAJOR_FORMATS:
        raise ValueError(f"{name} must have the ND layout, got NPU format {layout}")


def _require_contiguous(name: str, tensor: torch.Tensor) -> None:
    if not tensor.is_contiguous():
        raise ValueError(
            f"{name} must be contiguous, got shape {list(tensor.shape)} with strides {list(tensor.stride())}"
        )


def activation(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """A per-call input, copied if it is strided."""
    _require_row_major(name, tensor)
    return tensor.contiguous()


def dense(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """An output, or a parameter that must not be copied on each call."""
    _require_contiguous(name, tensor)
    _require_row_major(name, tensor)
    return tensor


def optional(name: str, tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else dense(name, tensor)


def row(name: str, vector: torch.Tensor | None) -> torch.Tensor | None:
    """A 1-D parameter as [1, n]. A reshape inside the kernel would cost a scheduling stage."""
    if vector is None:
        return None
    _require_contiguous(name, vector)
    return vector.unsqueeze(0)


def weight(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """A matmul weight, ND or NZ."""
    _require_contiguous(name, tensor)
    if not npu.holds(tensor) or (layout := npu.storage_format(tensor)) in npu.ROW_MAJOR_FORMATS:
        return tensor
    if layout != npu.FORMAT_NZ:
        raise ValueError(f"{name} must have the ND or NZ layout, got NPU format {layout}")
    if tensor.untyped_storage().nbytes() - tensor.nbytes >= 16 * tensor.shape[-1]:  # more than padding
        raise ValueError(f"{name} must be a whole NZ tensor, got a slice of one. Slice it first, then call to_nz.")
    if tensor._base is not None and tensor._base.shape[-2:] != tensor.shape[-2:]:
        raise ValueError(f"{name} must be a whole NZ tensor, got a reshape of one. Reshape it first, then call to_nz.")
    if not fits_nz(tensor):
        raise ValueError(
            f"{name} must be ND at shape {list(tensor.shape)}, got NZ: PyPTO takes NZ only with rows in multiples "
            "of 16 and columns in multiples of 32 bytes. pypto_moe.to_nz leaves such a weight ND."
        )
    return tensor


def stored_weight(name: str, tensor: torch.Tensor, may_be_transposed: bool) -> tuple[torch.Tensor, bool]:
    """A matmul weight as it lies in memory, and whether that is [..., out, in]."""
    is_transposed = may_be_transposed and not tensor.is_contiguous() and tensor.mT.is_contiguous()
    return weight(name, tensor.mT if is_transposed else tensor), is_transposed


def mx_scale(name: str, tensor: torch.Tensor) -> tuple[torch.Tensor, bool]:
    """MX scales as they lie in memory, and whether that is [out, in / 64, 2]."""
    is_transposed = not tensor.is_contiguous() and tensor.transpose(0, 1).is_contiguous()
    return dense(name, tensor.transpose(0, 1) if is_transposed else tensor).view(torch.float8_e8m0fnu), is_transposed


def reinterpreted(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A contiguous tensor's bytes as another type.

    `view` alone refuses one whose axis of size 1 has an odd stride, which torch counts as contiguous.
    """
    if tensor.dtype == dtype:
        return tensor
    width = tensor.shape[-1] * tensor.itemsize // dtype.itemsize
    return tensor.as_strided((tensor.numel(),), (1,)).view(dtype).view(*tensor.shape[:-1], width)


def words(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous integer matrix as int32, an int64 as two words with the low one first. PyPTO indexes with int32."""
    return reinterpreted(tensor, torch.int32)


def window(name: str, tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    """An output that may be a column slice, as the matrix that holds it and its first column there."""
    _require_row_major(name, tensor)
    (rows, columns), (pitch, step) = tensor.shape, tensor.stride()
    if pitch > columns and (step == 1 or columns == 1):
        offset = int(tensor.storage_offset())
        first = offset % pitch
        end = (offset - first + rows * pitch) * tensor.element_size()
        if first + columns <= pitch and end <= tensor.untyped_storage().nbytes():
            return tensor.as_strided((rows, pitch), (pitch, 1), offset - first), first
    if not tensor.is_contiguous():
        raise ValueError(
            f"{name} must be contiguous or a column slice of a contiguous matrix, got strides {[pitch, step]}"
        )
    return tensor, 0
