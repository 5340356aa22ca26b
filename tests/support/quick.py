"""Keeps `pytest -m quick` quick: a test with that marker fails if it asks a worker for a job or runs a C++ compiler."""

import contextlib

import pytest

from pypto_moe.interfaces.cpu import pool, toolchain

SLOW_CALLS = {(pool, "call"): "traces, compiles or runs a kernel", (toolchain, "run_compiler"): "runs a C++ compiler"}
_ATTEMPTS = pytest.StashKey[list]()


@contextlib.contextmanager
def _refusing_slow_calls():
    attempts = []

    def refusal(what):
        def refuse(*arguments, **keywords):
            attempts.append(f"this test is marked quick, but it {what}")
            pytest.fail(attempts[0])

        return refuse

    with pytest.MonkeyPatch.context() as patch:
        for (module, name), what in SLOW_CALLS.items():
            patch.setattr(module, name, refusal(what))
        yield attempts


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    """Moves the marker from a file to its tests, except those that another marker shows to be long."""
    for item in [item for item in items if item.get_closest_marker("quick")]:
        for node in item.listchain():
            node.own_markers[:] = [marker for marker in node.own_markers if marker.name != "quick"]
        if not any(item.get_closest_marker(name) for name in ("soc", "sweep", "emulator")):
            item.add_marker("quick")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Around a test's fixtures too, of any scope."""
    if not item.get_closest_marker("quick"):
        return (yield)
    with _refusing_slow_calls() as item.stash[_ATTEMPTS]:
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    result = yield
    if attempts := item.stash.get(_ATTEMPTS, None):  # the test, or another thread, has swallowed the failure
        pytest.fail(attempts[0])
    return result
