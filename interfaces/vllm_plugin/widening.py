"""Serving a W8A8 shared expert from a widened copy: what that is compared with, and when the copy is refreshed."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from pypto_moe.interfaces.serving.widened_copy import LINEARS, WidenedCopy, call_after
from pypto_moe.interfaces.vllm_plugin.layer import swapped

UPDATES = ("reload_weights", "finish_weight_update", "reset_weights")  # each release has some of them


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


def follow_updates(worker: Any, copies: list[WidenedCopy]) -> None:
    """Refresh the copies after each of the worker's calls that may find the weights changed."""
    weights_sleep = False

    def refresh(*_: Any, **__: Any) -> None:
        for each in () if weights_sleep else copies:  # sleeping weights have no memory to read
            each.refresh()

    def slept(*_: Any, **__: Any) -> None:
        nonlocal weights_sleep
        weights_sleep = True

    def woke(tags: list[str] | None = None) -> None:
        """A trainer may wake the weights, write to them directly, and then wake the KV cache."""
        nonlocal weights_sleep
        weights_sleep = weights_sleep and tags is not None and "weights" not in tags
        with contextlib.suppress(ValueError):  # discarded scales may hold anything until they are loaded again
            refresh()

    call_after(worker, "sleep", slept)
    call_after(worker, "wake_up", woke)
    for name in UPDATES:
        # A worker's `reload_weights` calls its runner's, and 0.23 has only the runner's.
        if owner := next((each for each in (worker.model_runner, worker) if hasattr(each, name)), None):
            call_after(owner, name, refresh)
