"""One kernel call, as data."""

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

    @property
    def location(self) -> tuple[str, str]:
        """The kernel's module and name."""
        module, _, name = self.kernel.rpartition(":")
        return module or f"pypto_moe.kernels.{name}", name

    def with_tiling(self, tiling: Any) -> "Launch":
        return self._replace(config=(*self.config[:-1], tiling))
