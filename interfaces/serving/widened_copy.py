"""A 16-bit copy of a W8A8 shared expert's weights, which follows them at a fixed address."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pypto_moe.interfaces.weights import dequantize

LINEARS = ("gate_up_proj", "down_proj")


def call_after(owner: Any, method: str, then: Callable[..., None]) -> None:
    """From now on, `then` gets the arguments of each call of this object's method, once that has returned."""
    stock = getattr(owner, method)

    @functools.wraps(stock)
    def extended(*args: Any, **kwargs: Any) -> Any:
        result = stock(*args, **kwargs)
        then(*args, **kwargs)
        return result

    setattr(owner, method, extended)


class WidenedCopy:
    """Once made, it follows each load that ends in vLLM's `process_weights_after_loading`. Others need `refresh`."""

    def __init__(self, module: Any, dtype: torch.dtype) -> None:
        """`module` has the `LINEARS`, each with an int8 `weight` [in, out] and a `weight_scale` once it is loaded."""
        self.linears, self.dtype = [getattr(module, name) for name in LINEARS], dtype
        self.weights: list[Tensor] = []  # w13 and w2, while the copy exists
        for method in {linear.quant_method for linear in self.linears}:
            call_after(method, "process_weights_after_loading", lambda layer: self.refresh(layer))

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
    def refresh(self, only: Any = None) -> None:
        """Write the present weights of both linear layers, or `only` of one, to where captured graphs read them."""
        for linear, copy in zip(self.linears, self.weights, strict=False):
            # A layer-by-layer reload keeps a layer on the meta device until its new weights have arrived.
            if (only is None or only is linear) and not linear.weight.is_meta:
                copy.copy_(self._widened(linear))
