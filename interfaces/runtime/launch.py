"""One kernel call, as data."""

import functools
import importlib
from typing import Any, NamedTuple

import torch

from pypto_moe.kernels.tiling.problem import Problem


class KernelError(RuntimeError):
    """PyPTO could not compile or run a kernel."""


class Launch(NamedTuple):
    kernel: str  # a name in pypto_moe.kernels, or "module:function"
    tensors: tuple[torch.Tensor, ...]
    outputs: tuple[int, ...]  # indices of the tensors that the kernel writes
    config: tuple[Any, ...] = ()  # compile-time arguments, the tiling last
    problem: Problem | None = None  # what the tiling was chosen for
    weights: tuple[int, ...] = ()  # indices of the tensors that may be NZ
    per_token: tuple[int, ...] = ()  # indices of the tensors along whose rows the launch may be cut
    scratch: tuple[int, ...] = ()  # indices of the tensors that only pass values within the launch
    plans: bool = False  # its outputs steer the loops of the next launch
    most_rows: int = 0  # of any tensor that this variant writes, where that is less than the op's limits allow

    def with_tiling(self, tiling: Any) -> "Launch":
        return self._replace(config=(*self.config[:-1], tiling))


@functools.cache
def load_kernel(kernel: str) -> Any:
    """The jit function that a launch names. This imports PyPTO."""
    import pypto

    from pypto_moe.kernels.jit import IS_CANN_9

    if not IS_CANN_9:  # this pass only reorders code for a 950, and before CANN 9.1 it fails on a gather
        pypto.pypto_impl.SetPassConfig("PVC2_OOO", "TuneSyncForVF", "disable_pass", True)
    module, _, name = kernel.rpartition(":")
    return getattr(importlib.import_module(module or f"pypto_moe.kernels.{name}"), name)
