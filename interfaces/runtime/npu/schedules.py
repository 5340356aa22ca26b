"""Whether a call is for a captured graph, which decides the compiled variant that it gets.

A schedule lists a launch's tasks in order. PyPTO can build it once for an exact shape and keep it, which stalls the
host and takes device memory for good. A captured launch is worth that, and worth a tiling for its own range of token
counts. Eager calls come in every length, so they share two variants, which leave the schedule to the NPU's control CPU.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import torch

from pypto_moe.interfaces.runtime import npu

_captured_override: ContextVar[bool | None] = ContextVar("captured_override", default=None)


@contextlib.contextmanager
def as_captured(wanted: bool = True) -> Iterator[None]:
    """This thread's calls get the variants of a capture, without one. With False, they get those of eager calls."""
    token = _captured_override.set(wanted)
    try:
        yield
    finally:
        _captured_override.reset(token)


def is_captured(tensor: torch.Tensor) -> bool:
    """The CPU tools get the variants of a capture, since those are the ones whose speed counts."""
    if (override := _captured_override.get()) is not None:
        return override
    return not npu.holds(tensor) or npu.is_capturing()
