"""Which tiling a call gets: the user's table first, then the shipped ones, then the default."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from pypto_moe.interfaces.runtime.files import user_table_path
from pypto_moe.kernels.chips import CHIPS, Chip
from pypto_moe.kernels.tiling.problem import Problem
from pypto_moe.kernels.tiling.space import default_tiling, suits
from pypto_moe.kernels.tiling.table import SHIPPED, Scheduling, Table, read_table


class Choice(NamedTuple):
    chip: Chip
    problem: Problem
    tiling: Any
    origin: str  # "shipped", "default" or the path of the user's table
    scheduling: Scheduling = Scheduling()

    def settings(self) -> str:
        return ", ".join([str(self.tiling), *(f"{name}={value}" for name, value in self.scheduling.options().items())])

    def as_suspect(self) -> str:
        """For the end of PyPTO's errors, which do not say where a tiling is from. Empty unless it is the user's."""
        if self.origin != str(user_table_path()):
            return ""
        return (
            f"\nThe tuning table {self.origin} sets the tiling of {self.problem} on the {self.chip}. "
            "If that entry is the cause, remove it and tune again."
        )


_on_trial: dict[tuple[Chip, Problem], Choice] = {}


@functools.cache
def _shipped() -> list[tuple[str, Table]]:
    return [("shipped", read_table(path)) for path in sorted(SHIPPED.glob("*.json"))]


@functools.cache
def tables() -> list[tuple[str, Table]]:
    """Each table and its origin, in order of precedence."""
    user = user_table_path()
    return [(str(user), read_table(user)), *_shipped()] if user.exists() else _shipped()


@functools.cache
def choose(chip: Chip, problem: Problem) -> Choice:
    entries = ((table.get((CHIPS[chip.name], problem)), origin) for origin, table in tables())
    found = (
        Choice(chip, problem, entry.tiling, origin, entry.scheduling)
        for entry, origin in entries
        if entry and (origin != "shipped" or suits(chip, problem, entry.tiling))
    )
    choice = _on_trial.get((chip, problem)) or next(found, None)
    choice = choice or Choice(chip, problem, default_tiling(chip, problem), "default")
    if os.environ.get("PYPTO_MOE_SHOW_TILING"):
        print(f"pypto-moe: {problem} on {chip} uses {choice.settings()} ({choice.origin})", file=sys.stderr)
    return choice


@contextlib.contextmanager
def on_trial(chip: Chip, problem: Problem, tiling: Any, scheduling: Scheduling) -> Iterator[None]:
    """Calls get this candidate as if it were in the first table."""
    _on_trial[chip, problem] = Choice(chip, problem, tiling, "on trial", scheduling)
    choose.cache_clear()
    try:
        yield
    finally:
        del _on_trial[chip, problem]
        choose.cache_clear()


def reload() -> None:
    """Read the user's table again at the next call."""
    tables.cache_clear()
    choose.cache_clear()
