"""The trials of one search, kept in the cache so that it can resume."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path

from pypto_moe import kernels
from pypto_moe.interfaces.cpu import toolchain
from pypto_moe.interfaces.runtime import cache
from pypto_moe.interfaces.runtime.files import cache_path, write_atomically
from pypto_moe.kernels.chips import Chip
from pypto_moe.kernels.tiling.problem import Problem

FORMAT = 1

Steps = dict[str, int]  # for each choice of a tiling, how many options it lies from the preferred one


class Journal:
    """`case` is what was timed. A change to the kernels or to PyPTO starts a new one, and so does a damaged file."""

    def __init__(self, chip: Chip, problem: Problem, source: str, case: str) -> None:
        code = [path.read_bytes() for path in sorted(Path(kernels.__path__[0]).rglob("*.py"))]
        name = toolchain.digest(FORMAT, chip, problem, source, case, toolchain.pypto_build(), code)
        self.path = cache_path() / "tuning" / f"{name}.json"
        self.steps: list[Steps] = []  # of each tiling that the search has tried
        self.cycles: dict[str, int | None] = {}  # of each candidate, or None if it failed
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            stored = json.loads(self.path.read_bytes())
            if all(cycles is None or (type(cycles) is int and cycles > 0) for cycles in stored["cycles"].values()):
                self.steps, self.cycles = stored["steps"], stored["cycles"]

    def time(self, candidate: object, measure: Callable[[], int], steps: Steps | None = None) -> int | None:
        """The candidate's cycles, which are measured only once."""
        name = str(candidate)
        if name not in self.cycles:
            try:
                self.cycles[name] = measure()
            except cache.CacheError:  # says nothing about the candidate
                raise
            except RuntimeError:
                self.cycles[name] = None
        if steps is not None:
            self.steps.append(steps)
        document = {"format": FORMAT, "steps": self.steps, "cycles": self.cycles}
        with cache.writing():
            write_atomically(self.path, json.dumps(document).encode())
        return self.cycles[name]
