"""Trial runs that go on after a launch fails, so that no rank leaves the others waiting in a collective."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from pypto_moe.interfaces.runtime.launch import Launch
from pypto_moe.kernels.catalog import OUTPUT

# None outside a trial run.
of_this_trial: ContextVar[list[Exception] | None] = ContextVar("of_this_trial", default=None)


@contextlib.contextmanager
def surviving() -> Iterator[list[Exception]]:
    """Once a launch of this thread fails, the list has its error, and launches only write zeros."""
    errors: list[Exception] = []
    token = of_this_trial.set(errors)
    try:
        yield errors
    finally:
        of_this_trial.reset(token)


def write_zeros(launch: Launch) -> None:
    for output in launch.having(OUTPUT).values():
        output.zero_()
