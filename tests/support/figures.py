"""The tables of modelled figures in docs/performance.md.

Each follows a line that ends with its `pypto-moe bench` command. A column that a flag heads adds that flag, and several
seeds stand for their mean. Any other heading names a figure, and then the PyPTO that it is for.
"""

import re
import statistics
from pathlib import Path
from typing import NamedTuple

from pypto_moe.kernels.releases import Release

PAGE = Path(__file__).parents[2] / "docs/performance.md"
TABLE = re.compile(r"`pypto-moe (bench[^`]*)`[^\n`]*\n\n((?:\|.*\n)+)")
PYPTOS = {"0.2.0": Release.WHEEL, "9.2": Release.CANN_9_2}
# The key of `bench --json`, the unit, and the format.
FIGURES = {
    "Cycles": ("cycles", 1, ",.0f"),
    "Total in us": ("cycles", 1800, ".1f"),  # on a 910
    "Span in us": ("span_cycles", 1800, ".1f"),
    "Uncorrected": ("uncorrected_cycles", 1, ",.0f"),
    "Span": ("span_cycles", 1, ",.0f"),
    "Trips built": ("trips_built", 1, ",.0f"),
    "Unfused": ("unfused_cycles", 1, ",.0f"),
    "Upstream": ("upstream_cycles", 1, ",.0f"),
    "Floor": ("floor_cycles", 1, ",.0f"),
    "MB moved": ("bytes_moved", 1e6, ",.1f"),
    "MB needed": ("compulsory_bytes", 1e6, ",.1f"),
}


class Row(NamedTuple):
    commands: list[list[str]]  # one for each seed
    cells: dict[tuple[str, Release], str]

    def stated(self, release):
        return {name: text for (name, pypto), text in self.cells.items() if pypto is release}


def _cells(line):
    return [cell.strip().strip("`") for cell in line.split("|")[1:-1]]


def _row(command, named):
    flags = {name: text for name, text in named.items() if name.startswith("--")}
    seeds = [["--seed", seed] for seed in flags.pop("--seed", "").split(", ") if seed] or [[]]
    words = [*command.split(), *(word for name, text in flags.items() for word in (name, text.replace(",", "")))]
    figures = {tuple(name.split(", ")): text for name, text in named.items() if ", " in name}
    cells = {(name, PYPTOS[pypto]): text for (name, pypto), text in figures.items() if pypto in PYPTOS}
    return Row([[*words, *seed, "--json"] for seed in seeds], cells)


def tables():
    for command, text in TABLE.findall(PAGE.read_text()):
        headings, _, *rows = map(_cells, text.splitlines())
        yield [_row(command, dict(zip(headings, cells, strict=True))) for cells in rows]


def as_written(name, results):
    """A figure as the page has it, from what `bench` gave for each seed."""
    key, unit, form = FIGURES[name]
    uncorrected = ({"uncorrected_cycles": result["cycles"]} | result for result in results)  # absent if they are equal
    return format(statistics.mean(result[key] for result in uncorrected) / unit, form)
