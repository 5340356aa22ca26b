"""Sends each launch to the NPU, to the CPU tools, or to a tool that asked for it."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar

import torch

from pypto_moe.interfaces.runtime import npu
from pypto_moe.interfaces.runtime.launch import Launch
from pypto_moe.interfaces.runtime.npu import launcher
from pypto_moe.kernels.catalog import OUTPUT
from pypto_moe.kernels.chips import ASCEND_910, CHIPS, Chip
from pypto_moe.kernels.specs import require_member

_interceptor: ContextVar[tuple[Callable[[Launch], object], Chip] | None] = ContextVar("interceptor", default=None)
_errors: ContextVar[list[Exception] | None] = ContextVar("errors", default=None)
_modelled: ContextVar[Chip | None] = ContextVar("modelled", default=None)


@contextlib.contextmanager
def intercept(handler: Callable[[Launch], object], chip: Chip = ASCEND_910) -> Iterator[None]:
    """Hand this thread's launches to `handler`, tiled for `chip`. Tools thus see exactly what a public call does."""
    token = _interceptor.set((handler, chip))
    try:
        yield
    finally:
        _interceptor.reset(token)


@contextlib.contextmanager
def surviving() -> Iterator[list[Exception]]:
    """For trial runs: once a launch of this thread fails, the list has its error, and launches only write zeros."""
    errors: list[Exception] = []
    token = _errors.set(errors)
    try:
        yield errors
    finally:
        _errors.reset(token)


@contextlib.contextmanager
def modelling(chip: Chip) -> Iterator[None]:
    """This thread's calls on CPU tensors run for this chip."""
    token = _modelled.set(chip)
    try:
        yield
    finally:
        _modelled.reset(token)


def default_chip() -> Chip:
    """The chip that CPU tensors are run for."""
    name = os.environ.get("PYPTO_MOE_SOC") or ASCEND_910.name
    require_member("PYPTO_MOE_SOC", name, CHIPS)
    return CHIPS[name]


def target_chip(tensor: torch.Tensor) -> Chip:
    """The chip to choose tilings for."""
    if interceptor := _interceptor.get():
        return interceptor[1]
    return npu.chip() if npu.holds(tensor) else _modelled.get() or default_chip()


def sees_values(tensor: torch.Tensor) -> bool:
    """Whether a launch runs on the CPU, where an op may check its tensors' values."""
    return not npu.holds(tensor) and _interceptor.get() is None


def _send(launch: Launch, on_cpu: Callable[[Launch], None]) -> None:
    if interceptor := _interceptor.get():
        interceptor[0](launch)
    elif npu.holds(launch.first):
        launcher.run(launch)
    else:
        on_cpu(launch)


def run(launch: Launch, on_cpu: Callable[[Launch], None]) -> None:
    errors = _errors.get()
    if not errors:
        try:
            return _send(launch, on_cpu)
        except Exception as error:
            if errors is None:
                raise
            errors.append(error)
    for output in launch.having(OUTPUT).values():
        output.zero_()


@functools.cache
def any_int32(device: torch.device) -> torch.Tensor:
    """For `kernels.jit.known_at_launch`. Its values do not matter."""
    return torch.empty(1, 8, dtype=torch.int32, device=device)
