"""What a shared expert's widened copy is compared with."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from pypto_moe.interfaces.serving.widened_copy import LINEARS
from pypto_moe.interfaces.vllm_plugin.layer import swapped


class _Unquantised(torch.nn.Module):
    def __init__(self, linear: Any, dtype: torch.dtype) -> None:
        """Quantising an identity matrix loses nothing, so the stock product with one is the dequantised weight."""
        super().__init__()
        identity = torch.eye(len(linear.weight), dtype=dtype, device=linear.weight.device)
        self.matrix = linear.quant_method.apply(linear, identity, None)

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        return x @ self.matrix, None


@contextlib.contextmanager
def stock_in_16_bits(module: Any, dtype: torch.dtype) -> Iterator[None]:
    """The stock shared expert quantises no activation. Neither our copy nor our `dequantize` has a part in this."""
    with contextlib.ExitStack() as stack:
        for name in LINEARS:
            stack.enter_context(swapped(module._modules, name, _Unquantised(getattr(module, name), dtype)))
        yield
