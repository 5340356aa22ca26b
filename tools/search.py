"""Searches for the best tiling of one problem."""

import dataclasses
import hashlib
import multiprocessing
import random
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Protocol

import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage

from pypto_moe.interfaces import tilings
from pypto_moe.interfaces.runtime import cpu, dispatch, npu, toolchain
from pypto_moe.interfaces.runtime.files import cache_dir
from pypto_moe.interfaces.runtime.launch import Launch
from pypto_moe.kernels import config
from pypto_moe.kernels.tiling.problem import Problem
from pypto_moe.kernels.tiling.space import build_tiling, default_tiling
from pypto_moe.kernels.tiling.table import Entry, tiling_from_json
from pypto_moe.tools import device, measure, verification
from pypto_moe.tools.verification import Verdict
from pypto_moe.tools.workloads.base import CYCLES_PER_US, Workload

REACH = 4  # options on either side of the default that a choice may move
MAX_REPEATS = 60  # this many known tilings in a row end the search


class Judge(Protocol):
    """Times and checks candidates. A candidate that fails raises RuntimeError."""

    source: str

    def cycles(self, tiling: Any) -> int: ...

    def verify(self, tiling: Any) -> Verdict: ...


class CostModelJudge:
    source = "cost_model"

    def __init__(self, workload: Workload, problem: Problem, soc: str) -> None:
        self.workload, self.problem, self.soc = workload, problem, soc
        self.launch = next(launch for launch in measure.modelled_launches(workload, soc) if launch.problem == problem)

    def cycles(self, tiling: Any) -> int:
        return cpu.model(self.launch.with_tiling(tiling), self.soc).cycles

    def verify(self, tiling: Any) -> Verdict:
        return verification.on_host(self.workload.for_verifying(), self.soc, tilings={self.problem: tiling})


def _on_device(index: int, workload: Workload, problem: Problem, tiling: Any, timing: bool) -> Any:
    target = device.find(index)
    assert target is not None

    def run(launch: Launch) -> None:
        npu.run(launch.with_tiling(tiling) if launch.problem == problem else launch)

    with dispatch.intercept(run, npu.soc()):
        if not timing:
            return verification.on_device(workload, target)
        arguments = workload.to_device(workload.arguments(), target)
        return round(device.replay_us(lambda: workload.call(arguments)) * CYCLES_PER_US)


class DeviceJudge:
    """Runs each candidate in a process of its own, because a failed compile can end the process."""

    source = "device"

    def __init__(self, workload: Workload, problem: Problem, index: int) -> None:
        self.job = index, workload, problem

    def _call(self, tiling: Any, timing: bool) -> Any:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(_on_device, *self.job, tiling, timing).result()

    def cycles(self, tiling: Any) -> int:
        return self._call(tiling, timing=True)

    def verify(self, tiling: Any) -> Verdict:
        return self._call(tiling, timing=False)


def _open_study(soc: str, problem: Problem, source: str) -> optuna.Study:
    """The journal of earlier trials, so that a search resumes. A change to the kernels starts a new one."""
    digest = hashlib.sha256(f"{soc} {problem} {source} {toolchain.pypto_version()}".encode())
    for path in sorted(Path(config.__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    journal = cache_dir() / "tuning" / f"{digest.hexdigest()[:16]}.log"
    journal.parent.mkdir(exist_ok=True)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    storage = JournalStorage(JournalFileBackend(str(journal)))
    sampler = optuna.samplers.TPESampler(n_startup_trials=30)
    return optuna.create_study(study_name="tiling", storage=storage, sampler=sampler, load_if_exists=True)


def _propose(study: optuna.Study, problem: Problem, best: dict[str, int] | None) -> tuple[optuna.Trial, Any]:
    """Hold all but one or two choices at the best trial's. Stages interact little, and a trial costs seconds."""
    if best:
        free = random.sample(sorted(best), min(len(best), random.choice((1, 1, 2, 2, 3))))
        nudged = {
            name: max(-REACH, min(best[name] + random.choice((-1, 1)), REACH)) for name in free if random.random() < 0.6
        }
        study.enqueue_trial({name: step for name, step in best.items() if name not in free} | nudged)
    trial = study.ask()

    def choose(name: str, options: Sequence[int], preferred: int) -> int:
        if len(options) == 1:
            return preferred
        step = trial.suggest_int(name, *((0, 0) if best is None else (-REACH, REACH)))
        return options[max(0, min(options.index(preferred) + step, len(options) - 1))]

    return trial, build_tiling(problem, choose)


def search(
    problem: Problem,
    soc: str,
    judge: Judge,
    trials: int,
    seconds: float,
    stop: threading.Event,
    on_trial: Callable[[], object],
) -> Entry | None:
    """The fastest tiling that also passes verification, of up to `trials` in all, those of earlier runs included."""
    deadline = time.monotonic() + seconds
    study = _open_study(soc, problem, judge.source)
    like = default_tiling(problem)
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

    repeats = 0
    while not tried or (len(tried) < trials and repeats < MAX_REPEATS and time.monotonic() < deadline):
        if stop.is_set():
            return None
        finished = study.get_trials(deepcopy=False, states=[optuna.trial.TrialState.COMPLETE])
        trial, tiling = _propose(study, problem, study.best_params if finished else {} if tried else None)
        repeats = repeats + 1 if tiling in tried else 0
        cycles = cycles_of(tiling)
        trial.set_user_attr("tiling", dataclasses.asdict(tiling))
        trial.set_user_attr("cycles", cycles)
        study.tell(trial, cycles, optuna.trial.TrialState.COMPLETE if cycles else optuna.trial.TrialState.FAIL)
    cycles_of(tilings.choose(soc, problem).tiling)  # never end up slower than today

    ranking = sorted(((cycles, tiling) for tiling, cycles in tried.items() if cycles), key=lambda pair: pair[0])
    for cycles, tiling in ranking[:5]:
        try:
            verdict = judge.verify(tiling)
        except RuntimeError:
            continue
        if not verdict.failures:
            return Entry(
                tiling, cycles, float(f"{max(verdict.errors.values()):.2g}"), judge.source, toolchain.pypto_version()
            )
    return None
