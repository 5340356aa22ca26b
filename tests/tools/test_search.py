"""The search itself, with a judge that answers at once."""

import threading

import pytest

from pypto_moe import KernelError
from pypto_moe.kernels.tiling.problem import Problem
from pypto_moe.kernels.tiling.space import default_tiling
from pypto_moe.tools import search
from pypto_moe.tools.verification import Verdict

PROBLEM = Problem("select_experts", 256, experts=40)


class Judge:
    """Smaller blocks are faster, but a block of 1 crashes and one of 2 is wrong."""

    source = "cost_model"

    def __init__(self, interrupt_at=None):
        self.timed, self.interrupt_at = [], interrupt_at

    def cycles(self, tiling):
        if len(self.timed) == self.interrupt_at:
            raise KeyboardInterrupt
        self.timed.append(tiling.block)
        if tiling.block == 1:
            raise KernelError("crashed")
        return 100 + tiling.block

    def verify(self, tiling):
        return Verdict(["wrong"] if tiling.block == 2 else [], {"weights": 1e-7})


@pytest.fixture(autouse=True)
def empty_journal(tmp_path, monkeypatch):
    monkeypatch.setenv("PYPTO_MOE_CACHE", str(tmp_path))


def run(judge, trials=8, seconds=1e6):
    return search.search(PROBLEM, "910", judge, trials, seconds, threading.Event(), lambda: None)


def test_the_winner_neither_crashes_nor_is_wrong():
    judge = Judge()
    entry = run(judge)
    assert {1, 2} <= set(judge.timed) and len(set(judge.timed)) == len(judge.timed)
    assert (entry.tiling.block, entry.cycles) == (4, 104)


def test_it_resumes_where_it_was_interrupted():
    first, second = Judge(interrupt_at=3), Judge()
    with pytest.raises(KeyboardInterrupt):
        run(first)
    run(second, trials=5)
    assert len(second.timed) == 2 and not set(first.timed) & set(second.timed)


def test_no_time_leaves_the_default():
    assert run(Judge(), seconds=0).tiling == default_tiling(PROBLEM)
