"""Which chip a call is tiled for."""

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar

import torch

from pypto_moe.interfaces.runtime import npu
from pypto_moe.kernels.chips import ASCEND_910, CHIPS, Chip
from pypto_moe.kernels.specs import require_member

for_all_tensors: ContextVar[Chip | None] = ContextVar("for_all_tensors", default=None)
_for_cpu_tensors: ContextVar[Chip | None] = ContextVar("for_cpu_tensors", default=None)


@contextlib.contextmanager
def modelling(chip: Chip) -> Iterator[None]:
    """This thread's calls on CPU tensors run for this chip."""
    token = _for_cpu_tensors.set(chip)
    try:
        yield
    finally:
        _for_cpu_tensors.reset(token)


def default_chip() -> Chip:
    """The chip that CPU tensors are run for."""
    name = os.environ.get("PYPTO_MOE_SOC") or ASCEND_910.name
    require_member("PYPTO_MOE_SOC", name, CHIPS)
    return CHIPS[name]


def target_chip(tensor: torch.Tensor) -> Chip:
    """The chip to choose tilings for."""
    if chip := for_all_tensors.get():
        return chip
    return npu.chip() if npu.holds(tensor) else _for_cpu_tensors.get() or default_chip()
