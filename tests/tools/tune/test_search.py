"""The search itself, with a judge that answers at once."""

import random
import threading

import pytest

from pypto_moe import KernelError
from pypto_moe.interfaces.runtime.cache import CacheError
from pypto_moe.kernels import releases
from pypto_moe.kernels.chips import ASCEND_910
from pypto_moe.kernels.tiling.problem import Problem
from pypto_moe.kernels.tiling.space import default_tiling
from pypto_moe.kernels.tiling.table import Entry, Scheduling, table_text
from pypto_moe.tools.tune import search
from pypto_moe.tools.verify.verification import Verdict
from pypto_moe.tools.workloads import SharedExpert
from support.cases import SMALL

PROBLEM = Problem("select_experts", 256, experts=40)


class Judge:
    """Smaller blocks are faster, but a block of 1 crashes and one of 2 is wrong."""

    source, case = "cost_model", "--tp 1"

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


class ChipJudge(Judge):
    """Mode 1 is fastest but wrong, mode 2 gains, mode 3 crashes, and of the depths only 32 and 24 gain enough."""

    source = "device"

    def __init__(self, scheduling=None, timed=None):
        super().__init__()
        self.scheduling, self.timed = scheduling or Scheduling(), [] if timed is None else timed

    def options(self):
        return ["device_sched_mode", "stitch_function_max_num"]

    def under(self, scheduling):
        return ChipJudge(scheduling, self.timed)

    def cycles(self, tiling):
        mode, depth, *_ = self.scheduling
        cycles = super().cycles(tiling)
        if mode == 3:
            raise KernelError("crashed")
        return cycles - {1: 50, 2: 10}.get(mode, 0) - {24: 30, 32: 10, 128: 11}.get(depth, 0)

    def verify(self, tiling):
        return Verdict(["wrong"]) if self.scheduling.device_sched_mode == 1 else super().verify(tiling)


@pytest.fixture(autouse=True)
def empty_journal(tmp_path, monkeypatch):
    monkeypatch.setenv("PYPTO_MOE_CACHE", str(tmp_path))
    random.seed(0)


def run(judge, trials=8, seconds=1e6):
    return search.search(PROBLEM, ASCEND_910, judge, trials, seconds, threading.Event(), lambda: None)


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


@pytest.mark.parametrize("content", ["", '{"format": 1, "steps": [', "[]"])
def test_a_damaged_journal_starts_again(tmp_path, content):
    first = run(Judge())
    (journal,) = tmp_path.glob("tuning/*.json")
    journal.write_text(content)
    assert run(judge := Judge()) == first and judge.timed


def test_a_full_cache_is_not_held_against_a_candidate():
    class WithoutRoom(Judge):
        def cycles(self, tiling):
            raise CacheError("no room")

    with pytest.raises(CacheError):
        run(WithoutRoom())
    run(judge := Judge(), trials=1)
    assert judge.timed == [default_tiling(ASCEND_910, PROBLEM).block]


def test_the_search_leaves_a_default_that_crashes():
    class OnlyTheSmallest(Judge):
        def cycles(self, tiling):
            return super().cycles(tiling) if tiling.block == 4 else super().cycles(type(tiling)(1))

    assert run(OnlyTheSmallest()).tiling.block == 4


def test_a_chip_searches_the_scheduling_and_resumes():
    assert run(Judge()).scheduling == Scheduling()
    for is_resumed in (False, True):
        entry = run(judge := ChipJudge())
        assert (entry.tiling.block, entry.scheduling, entry.cycles) == (4, Scheduling(2, 32), 84)
        assert bool(judge.timed) != is_resumed


def test_a_chip_tries_the_launch_options_that_are_allowed(monkeypatch):
    class Launching(ChipJudge):
        def options(self):
            return ["launch_sched_aicpu_num"]

        def under(self, scheduling):
            tried.append(scheduling)
            return super().under(scheduling)

    tried = []
    run(Launching())
    assert {each.launch_sched_aicpu_num for each in tried} == {1, 2, 3, 4}
    assert {each.launch_early_mode for each in tried} == {None}


@pytest.mark.usefixtures("cann_9")
@pytest.mark.parametrize(("soc", "may_start_early"), [(220, True), (260, False)])
def test_which_launch_options_are_allowed(torch_npu, soc, may_start_early):
    torch_npu.npu.get_soc_version = lambda: soc
    (launch,) = (workload := SharedExpert(SMALL, 1)).launches()
    options = search.DeviceJudge(workload, launch.problem, 0).options()
    assert "launch_sched_aicpu_num" in options and ("launch_early_mode" in options) == may_start_early
    assert ("auto_mix_partition" in options) == (soc == 260)


@pytest.mark.usefixtures("each_version")
@pytest.mark.parametrize("gain", [1, 10])
def test_a_chip_keeps_weights_out_of_l2_if_pypto_can_and_that_gains_enough(monkeypatch, gain):
    (launch,) = (workload := SharedExpert(SMALL, 1)).launches()
    monkeypatch.setattr(ChipJudge, "options", lambda judge: search.DeviceJudge(workload, launch.problem, 0).options())
    monkeypatch.setattr(ChipJudge, "cycles", lambda judge, tiling: 100 - gain * (judge.scheduling.none_cacheable or 0))
    entry = search.search(launch.problem, ASCEND_910, ChipJudge(), 1, 1e6, threading.Event(), lambda: None)
    is_kept = gain == 10 and releases.installed() >= releases.Release.CANN_9_1
    assert entry.scheduling == Scheduling(none_cacheable=1 if is_kept else None)


def test_the_scheduling_in_use_stays_if_it_is_faster(user_table):
    in_use = Entry(default_tiling(ASCEND_910, PROBLEM), 1, 0.0, "device", "0.2.1", Scheduling(2, 24))
    user_table.write_text(table_text({(ASCEND_910, PROBLEM): in_use}))
    entry = run(ChipJudge(), seconds=0)
    assert (entry.tiling, entry.scheduling) == (in_use.tiling, in_use.scheduling)


def test_a_candidate_is_what_calls_get_on_the_chip(torch_npu, monkeypatch):
    def choice(*_, **__):
        return search.tilings.choose(ASCEND_910, PROBLEM)

    monkeypatch.setattr(search.device, "find", lambda index: "cpu")
    monkeypatch.setattr(search.verification, "before_device", choice)
    monkeypatch.setattr(search.verification, "on_device", choice)
    judge = search.DeviceJudge(SharedExpert(SMALL, 1), PROBLEM, 0).under(Scheduling(2, 32))
    assert search._on_device(*judge.job, "tiling", timing=False)[2:] == ("tiling", "on trial", Scheduling(2, 32))
    assert choice().origin == "default"


def test_no_time_leaves_the_default():
    assert run(Judge(), seconds=0).tiling == default_tiling(ASCEND_910, PROBLEM)
