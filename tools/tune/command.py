"""`pypto-moe tune`."""

import dataclasses
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import typer
from filelock import FileLock

from pypto_moe.interfaces import tilings
from pypto_moe.interfaces.runtime.cpu import pool, toolchain
from pypto_moe.interfaces.runtime.files import cache_dir, user_table_path, write_atomically
from pypto_moe.kernels.tiling.problem import Problem
from pypto_moe.kernels.tiling.table import Entry, read_table, table_text
from pypto_moe.tools.common import options
from pypto_moe.tools.common.options import out
from pypto_moe.tools.tune import search
from pypto_moe.tools.workloads.base import Workload
from pypto_moe.tools.workloads.presets import find_model

Size = Annotated[int | None, typer.Option(min=1, help="Replaces the model's size.")]


def _store(path: Path, soc: str, problem: Problem, entry: Entry) -> None:
    with FileLock(cache_dir() / "table.lock"):
        table = read_table(path) if path.exists() else {}
        write_atomically(path, table_text(table | {(soc, problem): entry}).encode())
    tilings.reload()


def tune(
    op: options.Op = "moe_fusion",
    model: options.Model = None,
    tp: options.Tp = None,
    ep: options.Ep = None,
    quant: options.Quant = "w8a8",
    tokens: options.Tokens = None,
    gate_dtype: options.GateDtype = "fp32",
    input_dtype: options.InputDtype = None,
    hidden: Size = None,
    experts: Size = None,
    intermediate: Size = None,
    soc: options.Soc = None,
    device: options.Device = None,
    budget: Annotated[
        float, typer.Option(min=0, help="Seconds for all searches. Checking the winners comes on top.")
    ] = 600,
    trials: Annotated[
        int, typer.Option(min=1, help="Most tilings to try for each token range, earlier runs included.")
    ] = 60,
    table: Annotated[Path | None, typer.Option(help="The table to update. Default: yours, which ops read.")] = None,
    show: Annotated[bool, typer.Option("--show", help="Only print the tilings that calls get now.")] = False,
) -> None:
    """Search for faster tilings, by replay time on an NPU and by the cost model without one. Run it again to resume."""
    sizes: dict[str, Any] = {"hidden": hidden, "experts": experts, "intermediate": intermediate}
    shape = dataclasses.replace(
        find_model(options.model_name(op, model)), **{name: size for name, size in sizes.items() if size}
    )
    kind = options.workload(op, shape, 1, tp, gate_dtype, ep, quant, input_dtype)
    counts = options.token_counts(tokens) if tokens else [min(most, 2048) for most in kind.token_ranges]
    npu, chip = options.target(soc, device)
    jobs: dict[Problem, Workload] = {}
    for count in counts:
        subject = dataclasses.replace(kind, tokens=count)
        for launch in subject.launches(chip):
            if launch.problem:
                jobs[launch.problem] = subject.for_tuning(launch.problem)
    if show:
        for problem in jobs:
            choice = tilings.choose(chip, problem)
            out.print(f"{problem} ({choice.origin})\n  {choice.settings()}", soft_wrap=True)
        return

    path = table or user_table_path()
    options.require_writable(path)
    if path.exists():
        read_table(path)
    if not npu:
        toolchain.require_supported_pypto()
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
            bar = progress.add_task(str(problem), total=trials)
            entry = search.search(problem, chip, judge, trials, seconds, stop, lambda: progress.advance(bar))
            progress.remove_task(bar)
            if entry:
                _store(path, chip, problem, entry)
                out.print(f"{problem}: {entry.cycles:,} {'measured' if npu else 'modelled'} cycles")
            elif not stop.is_set():
                out.print(f"{problem}: no candidate passed verification; `pypto-moe verify` shows why")
            return entry is not None

        try:
            succeeded = list(threads.map(tune_one, jobs))
        finally:
            stop.set()
    if not all(succeeded):
        raise typer.Exit(1)
    out.print(f"Wrote {path}", soft_wrap=True)
