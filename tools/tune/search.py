"""Searches for the best tiling of one problem."""

import dataclasses
import functools
import hashlib
import math
import operator
import random
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage

from pypto_moe.interfaces import tilings
from pypto_moe.interfaces.runtime import npu
from pypto_moe.interfaces.runtime.cpu import host, toolchain
from pypto_moe.interfaces.runtime.files import cache_dir
from pypto_moe.kernels import sizes
from pypto_moe.kernels.chips import Chip
from pypto_moe.kernels.tiling.problem import Problem
from pypto_moe.kernels.tiling.space import Choose, build_tiling, default_tiling
from pypto_moe.kernels.tiling.table import Entry, Scheduling, tiling_from_json, tiling_to_json
from pypto_moe.tools.verify import verification
from pypto_moe.tools.verify.verification import Verdict
from pypto_moe.tools.workloads import device, measure
from pypto_moe.tools.workloads.base import Workload

REACH = 4  # options on either side of the default that a choice may move
MAX_REPEATS = 60  # this many known tilings in a row end the search
SCHEDULING_OPTIONS = {"device_sched_mode": (0, 1, 2, 3), "stitch_function_max_num": (8, 16, 32, 64, 128)}
SCHEDULING_SHARE = 0.25  # of a search's time on a chip
LEAST_GAIN = 0.02  # of a scheduling option: less is noise, and not worth a larger workspace


class Judge(Protocol):
    """Times and checks candidates. A candidate that fails raises RuntimeError."""

    source: str

    def cycles(self, tiling: Any) -> int: ...

    def verify(self, tiling: Any) -> Verdict: ...


@runtime_checkable
class SchedulingJudge(Judge, Protocol):
    """A judge to which scheduling options make a difference."""

    def under(self, scheduling: Scheduling) -> Judge: ...


class CostModelJudge:
    source = "cost_model"

    def __init__(self, workload: Workload, problem: Problem, chip: Chip) -> None:
        self.workload, self.problem, self.chip = workload, problem, chip
        self.launch = next(launch for launch in measure.modelled_launches(workload, chip) if launch.problem == problem)

    def cycles(self, tiling: Any) -> int:
        return host.model(self.launch.with_tiling(tiling), self.chip).cycles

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
        arguments = workload.to_device(workload.arguments(), target)
        return round(device.replay_us(lambda: workload.call(arguments)) * npu.chip().cycles_per_us)


class DeviceJudge:
    """Runs each candidate in a process of its own, because a failed compile can end the process."""

    source = "device"

    def __init__(self, workload: Workload, problem: Problem, index: int, scheduling: Scheduling | None = None) -> None:
        self.job = index, workload, problem, scheduling or Scheduling()

    def under(self, scheduling: Scheduling) -> "DeviceJudge":
        index, workload, problem, _ = self.job
        return DeviceJudge(workload, problem, index, scheduling)

    def _call(self, tiling: Any, timing: bool) -> Any:
        return verification.in_own_process(_on_device, *self.job, tiling, timing)

    def cycles(self, tiling: Any) -> int:
        return self._call(tiling, timing=True)

    def verify(self, tiling: Any) -> Verdict:
        return self._call(tiling, timing=False)


def _open_study(chip: Chip, problem: Problem, source: str) -> optuna.Study:
    """The journal of earlier trials, so that a search resumes. A change to the kernels starts a new one."""
    digest = hashlib.sha256(f"{chip} {problem} {source} {toolchain.pypto_version()}".encode())
    for path in sorted(Path(sizes.__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    journal = cache_dir() / "tuning" / f"{digest.hexdigest()[:16]}.log"
    journal.parent.mkdir(exist_ok=True)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    storage = JournalStorage(JournalFileBackend(str(journal)))
    sampler = optuna.samplers.TPESampler(n_startup_trials=30)
    return optuna.create_study(study_name="tiling", storage=storage, sampler=sampler, load_if_exists=True)


def _stepping(step_of: Callable[[str], int]) -> Choose:
    """Makes each choice by its distance from the preferred option, so that steps carry over between problems."""

    def choose(name: str, options: Sequence[int], preferred: int) -> int:
        if len(options) == 1:
            return preferred
        return options[max(0, min(options.index(preferred) + step_of(name), len(options) - 1))]

    return choose


def _numbers(tiling: Any) -> list[int]:
    return [n for field in dataclasses.astuple(tiling) for n in (field if isinstance(field, tuple) else [field])]


def _steps_to(chip: Chip, problem: Problem, tiling: Any) -> dict[str, int]:
    """The steps that build `tiling`, or the nearest one, found a choice at a time."""
    steps: dict[str, int] = {}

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


def _starting_points(problem: Problem, chip: Chip) -> list[dict[str, int]]:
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


def _near(best: dict[str, int]) -> dict[str, int]:
    """Hold all but a few choices at the best trial's. Stages interact little, and a trial costs seconds."""
    free = random.sample(sorted(best), min(len(best), random.choice((1, 1, 2, 2, 3))))
    nudged = {
        name: max(-REACH, min(best[name] + random.choice((-1, 1)), REACH)) for name in free if random.random() < 0.6
    }
    return {name: step for name, step in best.items() if name not in free} | nudged


def _propose(study: optuna.Study, chip: Chip, problem: Problem, steps: dict[str, int]) -> tuple[optuna.Trial, Any]:
    """The sampler makes the choices that `steps` leaves open."""
    study.enqueue_trial(steps)
    trial = study.ask()
    return trial, build_tiling(chip, problem, _stepping(lambda name: trial.suggest_int(name, -REACH, REACH)))


def _verified(judge: Judge, tiling: Any, cycles: int) -> Entry | None:
    try:
        verdict = judge.verify(tiling)
    except RuntimeError:
        return None
    if verdict.failures:
        return None
    return Entry(tiling, cycles, float(f"{max(verdict.errors.values()):.2g}"), judge.source, toolchain.pypto_version())


def _with_best_scheduling(
    best: Entry, in_use: tilings.Choice, judge: SchedulingJudge, study: optuna.Study, has_time: Callable[[], bool]
) -> Entry:
    """Vary one option at a time. A change is kept if it gains enough and passes verification."""

    def better(tiling: Any, scheduling: Scheduling, least_gain: float) -> Entry | None:
        name = f"{tiling} {scheduling}"
        if name not in study.user_attrs:
            try:
                study.set_user_attr(name, judge.under(scheduling).cycles(tiling))
            except RuntimeError:
                study.set_user_attr(name, None)
        cycles = study.user_attrs[name]
        if not cycles or cycles >= best.cycles * (1 - least_gain):
            return None
        entry = _verified(judge.under(scheduling), tiling, cycles)
        return entry and dataclasses.replace(entry, scheduling=scheduling)

    winner = best.tiling
    for option, values in SCHEDULING_OPTIONS.items():
        for value in values:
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
    study = _open_study(chip, problem, judge.source)
    like = default_tiling(chip, problem)
    tried: dict[Any, int | None] = {
        tiling_from_json(trial.user_attrs["tiling"], like): trial.user_attrs["cycles"]
        for trial in study.trials
        if "cycles" in trial.user_attrs
    }

    def cycles_of(tiling: Any) -> int | None:
        if tiling not in tried:
            try:
                tried[tiling] = judge.cycles(tiling)
            except RuntimeError:
                tried[tiling] = None
            on_trial()
        return tried[tiling]

    repeats, starts = 0, _starting_points(problem, chip)
    while not tried or (len(tried) < trials and repeats < MAX_REPEATS and time.monotonic() < deadline):
        if stop.is_set():
            return None
        finished = study.get_trials(deepcopy=False, states=[optuna.trial.TrialState.COMPLETE])
        steps = starts.pop(0) if starts else _near(study.best_params) if finished else {}
        trial, tiling = _propose(study, chip, problem, steps)
        repeats = repeats + 1 if tiling in tried else 0
        cycles = cycles_of(tiling)
        trial.set_user_attr("tiling", tiling_to_json(tiling))
        trial.set_user_attr("cycles", cycles)
        study.tell(trial, cycles, optuna.trial.TrialState.COMPLETE if cycles else optuna.trial.TrialState.FAIL)
    in_use = tilings.choose(chip, problem)
    cycles_of(in_use.tiling)  # never end up slower than today

    ranking = sorted(((cycles, tiling) for tiling, cycles in tried.items() if cycles), key=lambda pair: pair[0])
    best = next(filter(None, (_verified(judge, tiling, cycles) for cycles, tiling in ranking[:5])), None)
    if best is None or not isinstance(judge, SchedulingJudge):
        return best
    end = max(end, time.monotonic() + seconds * SCHEDULING_SHARE)  # checking the winner comes on top
    return _with_best_scheduling(best, in_use, judge, study, lambda: time.monotonic() < end and not stop.is_set())
