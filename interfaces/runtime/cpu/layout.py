"""The NZ layout of a weight, as the CPU tools hand it to PyPTO's code."""

import torch


def nz_strips(weight: torch.Tensor) -> torch.Tensor:
    """A view of each [K, N] matrix as [N / c, K, c], with c columns to 32 bytes. Made contiguous, it is NZ."""
    return weight.unflatten(-1, (-1, 32 // weight.element_size())).transpose(-2, -3)
