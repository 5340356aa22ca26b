"""Runs the searches side by side, and stores each winner at once."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from filelock import FileLock

from pypto_moe.interfaces.cpu import pool, toolchain
from pypto_moe.interfaces.runtime import cache, tilings
from pypto_moe.interfaces.runtime.files import cache_dir, probe, write_atomically
from pypto_moe.kernels.chips import CHIPS, Chip
from pypto_moe.kernels.tiling.problem import Problem
from pypto_moe.kernels.tiling.table import Entry, Table, read_table, table_text
from pypto_moe.tools.common import options
from pypto_moe.tools.common.options import out
from pypto_moe.tools.tune import search
from pypto_moe.tools.tune.journal import Journal
from pypto_moe.tools.workloads import device, measure
from pypto_moe.tools.workloads.base import Workload


def _read(path: Path) -> Table:
    return read_table(path) if path.exists() else {}


def _is_measured(table: Table, chip: Chip, problem: Problem) -> bool:
    """Whether this problem's entry was timed on a chip. A modelled one must not replace it."""
    entry = table.get((CHIPS[chip.name], problem))
    return entry is not None and entry.source == search.DeviceJudge.source


def _store(path: Path, chip: Chip, problem: Problem, entry: Entry) -> None:
    with FileLock(cache_dir() / "table.lock"):
        table = _read(path)
        if entry.source == search.DeviceJudge.source or not _is_measured(table, chip, problem):
            write_atomically(path, table_text(table | {(CHIPS[chip.name], problem): entry}).encode())
    tilings.reload()


def tune_all(
    jobs: dict[Problem, Workload], npu: torch.device | None, chip: Chip, trials: int, budget: float, path: Path
) -> bool:
    """Whether every problem got a tiling."""
    table = _read(path)
    for problem in [problem for problem in jobs if not npu and _is_measured(table, chip, problem)]:
        out.print(f"{problem}: keeps the tiling that was measured on a chip")
        jobs = {other: subject for other, subject in jobs.items() if other != problem}
    if not jobs:
        return True
    with cache.writing():
        probe(cache_dir())
    if npu:
        device.require_graphs()
        for subject in jobs.values():
            measure.require_timeable(subject)
    else:
        toolchain.interpreter_library()
    workers = 1 if npu else min(pool.MAX_WORKERS, len(jobs))
    seconds, stop = budget / math.ceil(len(jobs) / workers), threading.Event()

    with options.progress() as progress, ThreadPoolExecutor(workers) as threads:

        def tune_one(problem: Problem) -> bool:
            subject = jobs[problem]
            judge = (
                search.DeviceJudge(subject, problem, npu.index)
                if npu
                else search.CostModelJudge(subject, problem, chip)
            )
            in_use = tilings.choose(chip, problem).tiling
            bar = progress.add_task(str(problem), total=trials)
            entry = search.search(problem, chip, judge, trials, seconds, stop, lambda: progress.advance(bar))
            progress.remove_task(bar)
            if entry:
                _store(path, chip, problem, entry)
                before = Journal(chip, problem, judge.source, judge.case).cycles.get(str(in_use))
                was = f"{before / chip.cycles_per_us:.1f} us" if before else "a failure"
                now = f"{entry.cycles / chip.cycles_per_us:.1f} us"
                out.print(f"{problem}: {was} before, {now} now ({'measured' if npu else 'modelled'})", soft_wrap=True)
            elif not stop.is_set():
                out.print(f"{problem}: no candidate passed verification; `pypto-moe verify` shows why")
            return entry is not None

        try:
            return all(list(threads.map(tune_one, jobs)))  # one failure must not stop the others
        finally:
            stop.set()
