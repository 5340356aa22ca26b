"""Sends each launch to the NPU, to the CPU tools, or to a tool that asked for it."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

import torch

from pypto_moe.interfaces.runtime import failures, npu, targets
from pypto_moe.interfaces.runtime.launch import Launch
from pypto_moe.interfaces.runtime.npu import launcher
from pypto_moe.kernels.chips import ASCEND_910, Chip

Handler = Callable[[Launch], object]

_interceptor: ContextVar[Handler | None] = ContextVar("interceptor", default=None)


@contextlib.contextmanager
def intercept(handler: Handler, chip: Chip = ASCEND_910) -> Iterator[None]:
    """Hand this thread's launches to `handler`, tiled for `chip`. Tools thus see exactly what a public call does."""
    earlier_handler, earlier_chip = _interceptor.set(handler), targets.for_all_tensors.set(chip)
    try:
        yield
    finally:
        _interceptor.reset(earlier_handler)
        targets.for_all_tensors.reset(earlier_chip)


def sees_values(tensor: torch.Tensor) -> bool:
    """Whether a launch runs on the CPU, where an op may check its tensors' values."""
    return not npu.holds(tensor) and _interceptor.get() is None


def run(launch: Launch, on_cpu: Handler) -> None:
    errors, send = failures.of_this_trial.get(), _interceptor.get()
    if send is None:
        send = launcher.run if npu.holds(launch.first) else on_cpu
    try:
        if not errors:
            send(launch)
    except Exception as error:
        if errors is None:
            raise
        errors.append(error)
    if errors:
        failures.write_zeros(launch)
