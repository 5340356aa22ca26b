"""Keeps the long lists of cases out of the default run. `.ci/vllm -m sweep` runs the rest."""

import pytest

from harness import RELEASE


def sweep_except(cases, *kept):
    return [case if case in kept else pytest.param(case, marks=pytest.mark.sweep) for case in cases]


def same_on_every_release(test):
    """For a test of our own logic alone. By default it runs on the newest release only."""
    return test if RELEASE >= "0.35" else pytest.mark.sweep(test)
