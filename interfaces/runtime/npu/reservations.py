"""Keeps PyPTO from freeing a table that queued or captured launches still use.

From CANN 9.1, a compiled kernel whose loops pass rows to one another has one device table of which task wrote which
rows. A launch with more rows than any before it allocates a larger table and frees the old one at once. So we have the
table sized before the kernel's first launch, and never let it grow: a launch that outgrows it goes to a new copy of the
kernel. PyPTO holds every compiled kernel, and so its table, until the process ends.
"""

import contextlib
import functools
from collections.abc import Hashable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from pypto_moe.interfaces.runtime import npu
from pypto_moe.interfaces.runtime.launch import Launch
from pypto_moe.interfaces.runtime.npu import compiles, variants
from pypto_moe.kernels.catalog import OUTPUT, SCRATCH, Kernel
from pypto_moe.kernels.tiling.problem import MAX_TOKENS

# Where a launch does not name its most rows. A table for MAX_ROWS can take hundreds of megabytes.
MIN_ROWS = 4096
MAX_ROWS = MAX_TOKENS + 1  # scratch has a spare row
HEADROOM = 4


class Reservation(NamedTuple):
    kernel: Any
    rows: int


class _Longer(torch.Tensor):
    """A tensor that reports more rows than it has. It must never reach the device."""

    shape: Any = None


_growth: ContextVar[float] = ContextVar("growth", default=1.0)
_reservations: dict[Hashable, Reservation] = {}


@contextlib.contextmanager
def expecting(growth: float) -> Iterator[None]:
    """This thread's launches reserve for later ones that are `growth` times as long."""
    token = _growth.set(growth)
    try:
        yield
    finally:
        _growth.reset(token)


def _rehearse(kernel: Any, launch: Launch) -> bool:
    """Have PyPTO compile the kernel and size its table, without a launch."""
    return compiles.rehearse(kernel, launch.arguments(), launch.keywords)


def _lengthened(tensor: torch.Tensor, rows: int) -> torch.Tensor:
    longer = tensor.as_subclass(_Longer)
    longer.shape = torch.Size((rows, *tensor.shape[1:]))
    return longer


def _reserve(kernel: Any, launch: Launch, written: dict[str, torch.Tensor], needed: int, wanted: int) -> Reservation:
    # True shapes first: they compile the kernel, and show that PyPTO stops where we expect it to.
    if not _rehearse(kernel, launch):
        if compiles.started:
            _rehearse(kernel, launch)  # raises if the cause is an empty binary
        raise RuntimeError("this PyPTO launches without asking for a workspace, so its table cannot be reserved")
    rows = wanted
    while True:
        longer = launch.with_tensors(**{name: _lengthened(tensor, rows) for name, tensor in written.items()})
        try:
            _rehearse(kernel, longer)
            return Reservation(kernel, rows)
        except Exception:  # PyPTO allows a table 20 million cells, and the device may be short of memory
            if rows == needed:
                raise
            rows = max(rows // 2, needed)


@functools.cache
def _growing(kernel: Kernel) -> list[str]:
    dynamic = variants.dynamic_axes(kernel)
    return [name for name, role in kernel.tensors.items() if role in (SCRATCH, OUTPUT) and dynamic[name]]


@functools.cache
def has_table(kernel: Kernel) -> bool:
    """Only loops that pass a changing number of rows to one another need one that grows."""
    return any(kernel.tensors[name] is SCRATCH for name in _growing(kernel))


def reserved_copy(kernel: Any, launch: Launch, rehearses: bool) -> Any:
    """A copy of `kernel` whose table is large enough for the launch."""
    dynamic, tensors = variants.dynamic_axes(launch.kernel), launch.tensors
    signature = [(name, t.dtype, t.shape[dynamic[name] :]) for name, t in tensors.items() if t is not None]
    variant = kernel, *launch.keywords.values(), *map(npu.is_nz, launch.cube_weights().values()), *signature
    written = {name: tensor for name in _growing(launch.kernel) if (tensor := tensors.get(name)) is not None}
    needed = max(tensor.shape[0] for tensor in written.values())
    expected = max(needed, launch.most_rows or min(int(needed * _growth.get()), MAX_ROWS))
    reservation = _reservations.get(variant)
    if not rehearses:
        return kernel
    if reservation is None or reservation.rows < (needed if launch.most_rows else expected):
        wanted = expected if launch.most_rows else max(expected, MIN_ROWS, min(HEADROOM * needed, MAX_ROWS))
        reservation = _reservations[variant] = _reserve(variants.copy_of(kernel), launch, written, needed, wanted)
    return reservation.kernel
