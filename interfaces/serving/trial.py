"""What an engine's plugin must provide, so that a layer can be checked and timed with our ops in it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import Tensor

# A way is one set of ops that a layer can run. The plugin names its own, beside these three.
STOCK = "stock"
UNROUNDED = "unrounded"  # the stock ops on fp32 logits, for the self-check alone
WIDENED = "widened"  # the way before it, with a 16-bit copy in place of the W8A8 shared expert


class Unfit(Exception):
    """Our kernels cannot stand in for a stock module. The message is for the summary."""


class TrialLayer(Protocol):
    ways: tuple[str, ...]  # those with our ops, the default first

    def example(self, tokens: int, seed: int = 0) -> Tensor:
        """Hidden states, the same on every rank."""

    def launches(self, way: str, batch: int, seed: int = 0) -> list[tuple[Callable[..., Any], list[Tensor]]]:
        """Our ops with random inputs, to be called inside `batch`. They exchange nothing with other ranks."""

    def batch(self, tokens: int) -> AbstractContextManager[None]:
        """What the engine sets up around a batch of this size."""

    def baseline(self, way: str, batch: int) -> AbstractContextManager[None]:
        """Has the stock ops compute what this way is meant to, in a batch of this size."""

    def call(self, x: Tensor, way: str) -> Tensor:
        """The whole layer, inside `batch`. Every rank must call."""
