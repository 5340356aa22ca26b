"""Sends each launch to the NPU, to PyPTO's interpreter, or to a tool that asked for it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar

import torch

from pypto_moe.interfaces.runtime import cpu, npu
from pypto_moe.interfaces.runtime.launch import Launch
from pypto_moe.kernels.tiling.problem import MAX_TOKENS

_interceptor: ContextVar[tuple[Callable[[Launch], object], str] | None] = ContextVar("interceptor", default=None)


@contextlib.contextmanager
def intercept(handler: Callable[[Launch], object], soc: str = "910") -> Iterator[None]:
    """Hand this thread's launches to `handler`, tiled for `soc`. Tools thus see exactly what a public call does."""
    token = _interceptor.set((handler, soc))
    try:
        yield
    finally:
        _interceptor.reset(token)


def target_soc(tensor: torch.Tensor) -> str:
    """The chip to choose tilings for. The interpreter follows the 910."""
    if interceptor := _interceptor.get():
        return interceptor[1]
    return npu.soc() if npu.holds(tensor) else "910"


def interprets(tensor: torch.Tensor) -> bool:
    """Whether a launch goes to the interpreter, where values are at hand and may be checked."""
    return not npu.holds(tensor) and _interceptor.get() is None


def run(launch: Launch) -> None:
    if interceptor := _interceptor.get():
        interceptor[0](launch)
    elif npu.holds(launch.tensors[0]):
        npu.run(launch)
    else:
        cpu.interpret(launch)


@functools.cache
def placeholder(device: torch.device) -> torch.Tensor:
    """Stands in for an absent optional tensor. No kernel reads it."""
    return torch.empty(1, 8, dtype=torch.float32, device=device)


@functools.cache
def steering(device: torch.device) -> torch.Tensor:
    """The last tensor of a launch with a row for each token, for `kernels.jit.loop_end`. Its values do not matter."""
    return torch.empty(1, 8, dtype=torch.int32, device=device)


@functools.cache
def counting(device: torch.device) -> torch.Tensor:
    """0, 1, 2 and so on in fp32, as a row. A view into it turns a loop index into data.

    `pypto.full` takes a loop index too, but the interpreter then fills with 0.
    """
    numbers = torch.arange(MAX_TOKENS + 512, dtype=torch.float32, device=device)
    numbers[-256:] = -0.5  # equal to no index
    return numbers[None]
