"""Each modelled figure in the docs is what `bench` prints, on the PyPTO that the figure names."""

import json
import re

import pytest

from pypto_moe.kernels import releases
from pypto_moe.tools.workloads.base import TRIVIAL_CYCLES
from support import figures

RELEASE = releases.installed()


def rows():
    for table in figures.tables():
        for number, row in enumerate(row for row in table if row.stated(RELEASE)):
            yield pytest.param(row, id=" ".join(row.commands[0][1:-1]), marks=[pytest.mark.sweep] * bool(number))


@pytest.mark.parametrize("row", list(rows()))
def test_a_row_is_what_bench_prints(command, row):
    results = [json.loads(command(*words).out)[0] for words in row.commands]
    stated = row.stated(RELEASE)
    assert {name: figures.as_written(name, results) for name in stated} == stated


def test_no_count_of_cycles_stands_outside_those_tables():
    assert all(row.cells for table in figures.tables() for row in table)
    prose = figures.TABLE.sub("", figures.PAGE.read_text())
    counts = {int(text.replace(",", "")) for text in re.findall(r"\b\d{2,3}(?:,\d{3})+\b", prose)}
    assert counts <= set(TRIVIAL_CYCLES.values())  # test_cycles.py holds these
