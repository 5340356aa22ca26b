"""Every call and command line that the release took still means the same. Additions with a default are free."""

import json
import operator
from pathlib import Path

import pytest

import pypto_moe
from support import surface

pytestmark = [pytest.mark.any_pypto, pytest.mark.quick]

SURFACES = {path.parent.name: json.loads(path.read_text()) for path in Path(__file__).parent.glob("*/surface.json")}


@pytest.fixture(params=sorted(SURFACES))
def released(request):
    return SURFACES[request.param]


def breaks(released, today):
    """The parameters through which a released call would fail, or change its meaning."""
    found = []
    by_name = {name: (place, kind, default) for place, (name, kind, default) in enumerate(today)}
    for place, (name, kind, default) in enumerate(released):
        new_place, new_kind, new_default = by_name.pop(name, (None, None, None))
        is_reachable = new_kind in (kind, "POSITIONAL_OR_KEYWORD") and (kind == "KEYWORD_ONLY" or new_place == place)
        if not is_reachable or default not in (None, new_default):
            found.append(name)
    return found + [name for name, (_, kind, default) in by_name.items() if default is None and "VAR_" not in kind]


@pytest.mark.parametrize(
    ("today", "broken"),
    [
        (lambda a, b=1, *, c=2, d=3: None, []),
        (lambda a=0, b=1, c=2, **more: None, []),
        (lambda a, d=3, b=1, *, c=2: None, ["b"]),
        (lambda a, *, b=1, c=2: None, ["b"]),
        (lambda a, /, b=1, *, c=2: None, ["a"]),
        (lambda a, b=0, *, c: None, ["b", "c"]),
        (lambda a, b=1, *, d: None, ["c", "d"]),
    ],
)
def test_what_counts_as_a_break(today, broken):
    assert breaks(surface.parameters(lambda a, b=1, *, c=2: None), surface.parameters(today)) == broken


def test_names(released):
    assert set(released["names"]) <= set(pypto_moe.__all__)
    assert issubclass(pypto_moe.KernelError, RuntimeError)


def test_signatures(released):
    today = {name: surface.parameters(operator.attrgetter(name)(pypto_moe)) for name in released["signatures"]}
    broken = {name: breaks(parameters, today[name]) for name, parameters in released["signatures"].items()}
    assert broken == {name: [] for name in today}


def test_flags(released):
    today = surface.flags()
    if released["flags"]["run --tokens"][1] is not None:
        today["run --tokens"][1] = today["run --tokens"][1] or 16  # without an NPU, as test_run.py shows
    # A deliberate break, whose upgrade step is in CHANGELOG.md: the default was fp32, and is now the model's own type.
    for flag in ("run --gate-dtype", "bench --gate-dtype", "tune --gate-dtype"):
        assert (released["flags"][flag][1], today[flag][1]) == ("fp32", None)
        today[flag][1] = "fp32"
    assert {flag: today.get(flag) for flag in released["flags"]} == released["flags"]
    assert [flag for flag, (_, _, is_required) in today.items() if is_required] == []


def test_environment_variables(released):
    assert set(released["variables"]) - surface.strings_in_source() == set()
