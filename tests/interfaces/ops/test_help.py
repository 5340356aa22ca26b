"""`help` describes every parameter of the public ops and weight functions, and what they return."""

import inspect
import re

import pytest

import pypto_moe

pytestmark = [pytest.mark.any_pypto, pytest.mark.quick]

FUNCTIONS = [name for name, home in pypto_moe._HOMES.items() if home.startswith(("ops.", "weights"))]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_parameter_and_the_result_are_described(name):
    function = getattr(pypto_moe, name)
    sections = re.fullmatch(r".+\n\nArgs:\n(.+)\n\nReturns:\n    \S.+", inspect.getdoc(function), re.DOTALL)
    assert sections, "the docstring needs a summary, Args and Returns"
    described = re.findall(r"^    (\w+): \S", sections[1], re.MULTILINE)
    assert described == list(inspect.signature(function).parameters)
