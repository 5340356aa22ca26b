"""The guard of the `quick` marker."""

from pathlib import Path

import pytest

pytest_plugins = ["pytester"]
pytestmark = pytest.mark.any_pypto

TESTS = """
import contextlib, pytest, torch, pypto_moe
from pypto_moe.interfaces.cpu import toolchain

def kernel():
    pypto_moe.gate(torch.ones(1, 64), torch.ones(8, 64))

@pytest.fixture(scope="module")
def compiled():
    toolchain.run_compiler(["true"])

@pytest.mark.quick
class TestMarked:
    def test_kernel(self):
        kernel()

    def test_swallowed(self):
        with contextlib.suppress(BaseException):
            kernel()

    def test_fixture(self, compiled):
        pass

    def test_innocent(self):
        pass

def test_not_marked():
    assert toolchain.run_compiler(["true"]).returncode == 0
"""


@pytest.fixture
def run(pytester):
    def run(source, *options):
        pytester.makeini(f"[pytest]\npythonpath = '{Path(__file__).parent}'\nmarkers =\n  quick\n  sweep")
        pytester.makeconftest("pytest_plugins = ['support.quick']")
        pytester.makepyfile(source)
        return pytester.runpytest_subprocess(*options)

    return run


def test_a_quick_test_that_compiles_fails(run):
    result = run(TESTS)
    result.assert_outcomes(passed=2, failed=2, errors=1)
    result.stdout.fnmatch_lines(["*marked quick, but it runs a C++ compiler"])


def test_a_sweep_in_a_quick_file_is_left_out(run):
    source = """
        import pytest
        pytestmark = pytest.mark.quick
        def test_short(): pass
        @pytest.mark.sweep
        def test_long(): assert False
    """
    run(source, "-m", "quick").assert_outcomes(passed=1, deselected=1)
