"""The NZ layout of a weight."""

import torch


def fits_nz(weight: torch.Tensor) -> bool:
    """Whether PyPTO accepts this weight in the NZ layout."""
    rows, columns = weight.shape[-2:]
    return (
        weight.dtype in (torch.int8, torch.float8_e4m3fn, torch.bfloat16, torch.float16)
        and rows % 16 == 0
        and columns * weight.element_size() % 32 == 0
    )


def nz_strips(weight: torch.Tensor) -> torch.Tensor:
    """A view of each [K, N] matrix as [N / c, K, c], with c columns to 32 bytes. Made contiguous, it is NZ."""
    return weight.unflatten(-1, (-1, 32 // weight.element_size())).transpose(-2, -3)
