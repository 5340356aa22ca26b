"""Searches for the best tiling of one problem, by small steps from the best so far.

A kernel's stages interact little and a trial costs seconds, so a search ends before a model of the space would pay.
"""

import dataclasses
import functools
import math
import operator
import random
import statistics
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

from pypto_moe.interfaces.cpu import toolchain
from pypto_moe.interfaces.runtime import npu, tilings
from pypto_moe.interfaces.runtime.cache import CacheError
from pypto_moe.interfaces.runtime.npu import compiles, variants
from pypto_moe.kernels.chips import Chip
from pypto_moe.kernels.tiling.problem import Problem
from pypto_moe.kernels.tiling.space import Choose, build_tiling, default_tiling
from pypto_moe.kernels.tiling.table import Entry, Scheduling
from pypto_moe.tools.tune.journal import Journal, Steps
from pypto_moe.tools.verify import verification
from pypto_moe.tools.verify.verification import Verdict
from pypto_moe.tools.workloads import device, measure
from pypto_moe.tools.workloads.base import Workload, retiled

REACH = 4  # options on either side of the default that a choice may move
NUDGE_SHARE = 0.6  # of the moves, which go to the next option; the others go anywhere within reach
MAX_REPEATS = 500  # this many known tilings in a row end the search
SCHEDULING_OPTIONS = {
    "none_cacheable": (1,),
    "launch_early_mode": (1, 2),
    "launch_sched_aicpu_num": (1, 2, 3, 4),
    "auto_mix_partition": (1,),
    "device_sched_mode": (0, 1, 2, 3),
    "stitch_function_max_num": (8, 16, 32, 64, 128),
}
SCHEDULING_SHARE = 0.25  # of a search's time on a chip
LEAST_GAIN = 0.02  # of a scheduling option: less is noise, and not worth a larger workspace


class Judge(Protocol):
    """Times and checks candidates. A candidate that fails raises RuntimeError."""

    source: str
    case: str  # the flags that the problem leaves open, such as the routing

    def cycles(self, tiling: Any) -> int: ...

    def verify(self, tiling: Any) -> Verdict: ...


@runtime_checkable
class SchedulingJudge(Judge, Protocol):
    """A judge to which scheduling options make a difference."""

    def options(self) -> list[str]:
        """Those that this kernel may vary, on this chip and this PyPTO."""

    def under(self, scheduling: Scheduling) -> Judge: ...


class CostModelJudge:
    source = "cost_model"

    def __init__(self, workload: Workload, problem: Problem, chip: Chip) -> None:
        self.workload, self.problem, self.chip, self.case = workload, problem, chip, workload.parallelism
        self.launches = [
            (draw, next(launch for launch in measure.modelled_launches(draw, chip) if launch.problem == problem))
            for draw in workload.draws()
        ]

    def cycles(self, tiling: Any) -> int:
        runs = (measure.profile(draw, retiled(launch, tiling), self.chip) for draw, launch in self.launches)
        return round(statistics.mean(run.cycles for run in runs))

    def verify(self, tiling: Any) -> Verdict:
        return verification.on_host(self.workload.for_verifying(), self.chip, tilings={self.problem: tiling})


def _on_device(
    index: int, workload: Workload, problem: Problem, scheduling: Scheduling, tiling: Any, timing: bool
) -> Any:
    target = device.find(index)
    assert target is not None
    with tilings.on_trial(npu.chip(), problem, tiling, scheduling):
        if not timing:
            return verification.on_device(workload, target, verdict=verification.before_device(workload, npu.chip()))
        times = (measure.replay_us(draw, target) for draw in workload.draws())
        return round(statistics.mean(times) * npu.chip().cycles_per_us)


class DeviceJudge:
    """Runs each candidate in a process of its own, because a failed compile can end the process."""

    source = "device"

    def __init__(self, workload: Workload, problem: Problem, index: int, scheduling: Scheduling | None = None) -> None:
        self.job, self.case = (index, workload, problem, scheduling or Scheduling()), workload.parallelism

    def options(self) -> list[str]:
        _, workload, problem, _ = self.job
        kernel = next(launch.kernel for launch in workload.launches(npu.chip()) if launch.problem == problem)
        compiles.redirect_output()
        return variants.allowed(kernel, npu.chip())

    def under(self, scheduling: Scheduling) -> "DeviceJudge":
        index, workload, problem, _ = self.job
        return DeviceJudge(workload, problem, index, scheduling)

    def _call(self, tiling: Any, timing: bool) -> Any:
        return verification.in_own_process(_on_device, *self.job, tiling, timing)

    def cycles(self, tiling: Any) -> int:
        return self._call(tiling, timing=True)

    def verify(self, tiling: Any) -> Verdict:
        return self._call(tiling, timing=False)


def _stepping(step_of: Callable[[str], int]) -> Choose:
    """Makes each choice by its distance from the preferred option, so that steps carry over between problems."""

    def choose(name: str, options: Sequence[int], preferred: int) -> int:
        if len(options) == 1:
            return preferred
        return options[max(0, min(options.index(preferred) + step_of(name), len(options) - 1))]

    return choose


def _built(chip: Chip, problem: Problem, steps: Steps) -> Any:
    """Adds to `steps`, at the preferred option, the choices that it lacks."""
    return build_tiling(chip, problem, _stepping(lambda name: steps.setdefault(name, 0)))


def _numbers(tiling: Any) -> list[int]:
    return [n for field in dataclasses.astuple(tiling) for n in (field if isinstance(field, tuple) else [field])]


def _steps_to(chip: Chip, problem: Problem, tiling: Any) -> Steps:
    """The steps that build `tiling`, or the nearest one, found a choice at a time."""
    steps: Steps = {}

    def misses(name: str, step: int) -> tuple[int, int]:
        built = build_tiling(
            chip, problem, _stepping(lambda asked: step if asked == name else steps.setdefault(asked, 0))
        )
        return sum(map(operator.ne, _numbers(built), _numbers(tiling))), abs(step)

    misses("", 0)
    for _ in range(2):  # a choice can open others
        for name in list(steps):
            steps[name] = min(range(-REACH, REACH + 1), key=functools.partial(misses, name))
    return steps


def _starting_points(problem: Problem, chip: Chip) -> list[Steps]:
    """The steps of the default, and of the tuned problems that are most like this one."""

    def distance(key: tuple[Chip, Problem]) -> tuple[float, bool, bool]:
        pairs = zip(key[1][1:5], problem[1:5], strict=True)
        ratio = sum(abs(math.log((theirs + 1) / (ours + 1))) for theirs, ours in pairs)
        return ratio, key[1].operands != problem.operands, key[0] != chip

    known = {key: entry for _, table in reversed(tilings.tables()) for key, entry in table.items()}
    nearest = sorted((key for key in known if key[1].op == problem.op), key=distance)[:3]
    return [
        _steps_to(chip, problem, default_tiling(chip, problem)),
        *(_steps_to(*key, known[key].tiling) for key in nearest),
    ]


def _near(best: Steps) -> Steps:
    """Move one, two or three choices."""

    def moved(step: int) -> int:
        if random.random() < NUDGE_SHARE:
            return max(-REACH, min(step + random.choice((-1, 1)), REACH))
        return random.randint(-REACH, REACH)

    names = random.sample(sorted(best), min(len(best), random.choice((1, 1, 2, 2, 3))))
    return best | {name: moved(best[name]) for name in names}


def _verified(judge: Judge, tiling: Any, cycles: int) -> Entry | None:
    try:
        verdict = judge.verify(tiling)
    except CacheError:
        raise
    except RuntimeError:
        return None
    if verdict.failures:
        return None
    return Entry(tiling, cycles, float(f"{max(verdict.errors.values()):.2g}"), judge.source, toolchain.pypto_version())


def _with_best_scheduling(
    best: Entry, in_use: tilings.Choice, judge: SchedulingJudge, journal: Journal, has_time: Callable[[], bool]
) -> Entry:
    """Vary one option at a time. A change is kept if it gains enough and passes verification."""

    def better(tiling: Any, scheduling: Scheduling, least_gain: float) -> Entry | None:
        cycles = journal.time((tiling, scheduling), lambda: judge.under(scheduling).cycles(tiling))
        if not cycles or cycles >= best.cycles * (1 - least_gain):
            return None
        entry = _verified(judge.under(scheduling), tiling, cycles)
        return entry and dataclasses.replace(entry, scheduling=scheduling)

    winner, allowed = best.tiling, judge.options()
    for option, values in SCHEDULING_OPTIONS.items():
        for value in values if option in allowed else ():
            if has_time():
                best = better(winner, best.scheduling._replace(**{option: value}), LEAST_GAIN) or best
    if in_use.scheduling.options():  # never end up slower than today
        best = better(in_use.tiling, in_use.scheduling, 0) or best
    return best


def search(
    problem: Problem,
    chip: Chip,
    judge: Judge,
    trials: int,
    seconds: float,
    stop: threading.Event,
    on_trial: Callable[[], object],
) -> Entry | None:
    """The fastest tiling that also passes verification, of up to `trials` in all, those of earlier runs included.

    On a chip, the winner's scheduling options are searched next.
    """
    end = time.monotonic() + seconds
    deadline = end - seconds * SCHEDULING_SHARE if isinstance(judge, SchedulingJudge) else end
    journal = Journal(chip, problem, judge.source, judge.case)
    steps_of = {_built(chip, problem, steps): steps for steps in journal.steps}
    tried: dict[Any, int | None] = {tiling: journal.cycles.get(str(tiling)) for tiling in steps_of}

    def try_out(tiling: Any, steps: Steps | None = None) -> None:
        tried[tiling] = journal.time(tiling, lambda: judge.cycles(tiling), steps)
        on_trial()

    def best_steps() -> Steps:
        """While every trial has failed, the search wanders from any of them."""
        return steps_of[min(tried, key=lambda tiling: (tried[tiling] or math.inf, random.random()))]

    repeats, starts = 0, _starting_points(problem, chip)
    while not tried or (len(tried) < trials and repeats < MAX_REPEATS and time.monotonic() < deadline):
        if stop.is_set():
            return None
        steps = starts.pop(0) if starts else _near(best_steps())
        tiling = _built(chip, problem, steps)
        if tiling in tried:
            repeats += 1
        else:
            repeats, steps_of[tiling] = 0, steps
            try_out(tiling, steps)
    in_use = tilings.choose(chip, problem)
    if in_use.tiling not in tried:  # never end up slower than today
        try_out(in_use.tiling)

    ranking = sorted(((cycles, tiling) for tiling, cycles in tried.items() if cycles), key=lambda pair: pair[0])
    best = next(filter(None, (_verified(judge, tiling, cycles) for cycles, tiling in ranking[:5])), None)
    if best is None or not isinstance(judge, SchedulingJudge):
        return best
    end = max(end, time.monotonic() + seconds * SCHEDULING_SHARE)  # checking the winner comes on top
    return _with_best_scheduling(best, in_use, judge, journal, lambda: time.monotonic() < end and not stop.is_set())
