"""A 16-bit copy of a W8A8 shared expert's weights, which follows them at a fixed address."""

from typing import Any

import torch
from torch import Tensor

from pypto_moe.interfaces.weights import dequantize

LINEARS = ("gate_up_proj", "down_proj")


class WidenedCopy:
    def __init__(self, module: Any, dtype: torch.dtype) -> None:
        """`module` has the `LINEARS`, each with an int8 `weight` [in, out] and a `weight_scale` once it is loaded."""
        self.linears, self.dtype = [getattr(module, name) for name in LINEARS], dtype
        self.weights: list[Tensor] = []  # w13 and w2, while the copy exists

    @property
    def nbytes(self) -> int:
        return sum(weight.untyped_storage().nbytes() for weight in self.weights)

    def _widened(self, linear: Any) -> Tensor:
        return dequantize(linear.weight, linear.weight_scale.flatten(), self.dtype)

    def make(self) -> None:
        self.weights = self.weights or [self._widened(linear) for linear in self.linears]

    def free(self) -> None:
        """No graph that has captured the copy may be replayed after this."""
        self.weights = []

    @torch.inference_mode()
    def refresh(self) -> None:
        """Write the present weights to where captured graphs read them."""
        for linear, copy in zip(self.linears, self.weights, strict=False):
            # A layer-by-layer reload keeps a layer on the meta device until its new weights have arrived.
            if not linear.weight.is_meta:
                copy.copy_(self._widened(linear))
