"""Which tiling a call gets: the user's table first, then the shipped ones, then the default."""

import functools
import os
import sys
from typing import Any, NamedTuple

from pypto_moe.interfaces.runtime.files import user_table_path
from pypto_moe.kernels.tiling.problem import Problem
from pypto_moe.kernels.tiling.space import default_tiling
from pypto_moe.kernels.tiling.table import SHIPPED, Table, read_table


class Choice(NamedTuple):
    tiling: Any
    origin: str  # "shipped", "default" or the path of the user's table


@functools.cache
def tables() -> list[tuple[str, Table]]:
    """Each table and its origin, in order of precedence."""
    shipped = [("shipped", read_table(path)) for path in sorted(SHIPPED.glob("*.json"))]
    user = user_table_path()
    return [(str(user), read_table(user)), *shipped] if user.exists() else shipped


@functools.cache
def choose(soc: str, problem: Problem) -> Choice:
    found = (Choice(table[soc, problem].tiling, origin) for origin, table in tables() if (soc, problem) in table)
    choice = next(found, None) or Choice(default_tiling(problem), "default")
    if os.environ.get("PYPTO_MOE_SHOW_TILING"):
        print(f"pypto-moe: {problem} on {soc} uses {choice.tiling} ({choice.origin})", file=sys.stderr)
    return choice


def reload() -> None:
    """Read the tables again at the next call."""
    tables.cache_clear()
    choose.cache_clear()
