"""`run` of an op on an NPU: is the installation sound, is the op right, and is it faster than the stock ops?"""

import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from rich import box
from rich.table import Table

from pypto_moe.interfaces.runtime import npu
from pypto_moe.interfaces.runtime.npu import compiles, schedules
from pypto_moe.kernels.chips import Chip
from pypto_moe.tools.common import options
from pypto_moe.tools.common.options import out
from pypto_moe.tools.doctor.command import show
from pypto_moe.tools.doctor.findings import findings
from pypto_moe.tools.run.runs import Row, row_of, title
from pypto_moe.tools.workloads import device, measure
from pypto_moe.tools.workloads.base import Workload

TOKENS = (1, 16, 64)  # three variants for graphs and one for eager calls. The empty launch is the fifth compile
MARGIN = 0.03  # a smaller difference in time is a tie
MODES: dict[str, tuple[Callable[..., Any], Callable[..., float]]] = {
    "replay": (device.check_replay, device.replay_us),
    "eager": (device.check_eager, device.eager_us),
}


def _compile(subjects: list[Workload], target: torch.device) -> dict[str, Any]:
    """Before any stock op, whose code takes device memory too."""
    before, workspace = npu.bytes_outside_torch(), 0
    for subject in subjects:
        arguments = subject.to_device(subject.arguments(), target)
        for is_captured in (True, False):
            with schedules.as_captured(is_captured):
                workspace = max(workspace, npu.peak_bytes(functools.partial(subject.call, arguments)))
    taken = npu.bytes_outside_torch() - before
    return {"compile_seconds": list(compiles.seconds), "variant_bytes": taken, "workspace_bytes": workspace}


def _row(subject: Workload, mode: str, seed: int, target: torch.device) -> Row:
    check, timer = MODES[mode]
    row = row_of(subject.tokens, check(subject, target, seed=seed)) | {"mode": mode}
    arguments = subject.to_device(subject.arguments(seed), target)
    row["us"] = timer(lambda: subject.call(arguments))
    return row | {"empty_us": timer(device.empty_launch(target))} | measure.rival(subject, target, timer)


def _print_rows(rows: list[Row]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for heading in (
        "mode",
        "tokens",
        "ours, us",
        "torch_npu, us",
        "empty launch, us",
        "worst error",
        "checked against",
    ):
        table.add_column(heading, justify="right")
    for row in rows:
        times = (f"{row[key]:.1f}" if key in row else "-" for key in ("us", "stock_us", "empty_us"))
        against = "reference" + ", torch_npu" * any("torch_npu" in name for name in row["errors"])
        table.add_row(row["mode"], str(row["tokens"]), *times, f"{max(row['errors'].values()):.1e}", against)
    out.print(table)
    notes = [f"No torch_npu time: {row['stock_error']}" for row in rows if "stock_error" in row]
    for note in dict.fromkeys([*notes, *(caveat for row in rows for caveat in row.get("stock_caveats", ()))]):
        out.print(note, soft_wrap=True)


def _speed(rows: list[Row], mode: str) -> str:
    counts: dict[str, list[str]] = {}
    for row in (row for row in rows if row["mode"] == mode):
        outcome = "not compared with"
        if "stock_us" in row:
            ratio = row["us"] / row["stock_us"]
            outcome = "as fast as" if abs(ratio - 1) <= MARGIN else "faster than" if ratio < 1 else "slower than"
        counts.setdefault(outcome, []).append(str(row["tokens"]))
    return ", and ".join(f"{outcome} torch_npu at {', '.join(tokens)} tokens" for outcome, tokens in counts.items())


def _verdict(rows: list[Row], faults: list[str]) -> str:
    if faults:
        return f"FAILED. {'; '.join(faults)}"
    replay, eager = (_speed(rows, mode) for mode in MODES)
    return f"The results are right. Under replay, ours is {replay}. Eagerly, it is {eager}."


def run(subjects: list[Workload], model: str, seed: int, target: torch.device, chip: Chip, report: Path | None) -> bool:
    """Whether all is well. The report is written after each step, since a chip that hangs must not take it along."""
    rows: list[Row] = []
    facts: dict[str, Any] = {"op": subjects[0].op, "model": model, "options": subjects[0].parallelism, "doctor": []}
    faults: list[str] = []

    def begin(name: str) -> None:
        options.write_report(report, "run", chip, rows, **facts, verdict=f"UNFINISHED. It stopped while {name}.")

    begin("checking the installation")
    for finding in findings(target.index):
        show(finding)
        facts["doctor"].append(finding._asdict())
        faults += [f"{finding.subject} needs mending, as said above"] if finding.remedy else []
    out.print(f"\n{title(subjects[0], model)} on {target} (Ascend {chip})", soft_wrap=True)
    try:
        device.require_graphs()
        begin("compiling")
        facts["memory"] = memory = _compile(subjects, target)
        out.print(
            f"Our {len(memory['compile_seconds'])} variants took {sum(memory['compile_seconds']):.0f} s to compile, "
            f"and hold {memory['variant_bytes'] / 1e6:,.0f} MB of the NPU. A call borrows up to "
            f"{memory['workspace_bytes'] / 1e6:,.0f} MB more from torch.",
            soft_wrap=True,
        )
        for mode, subject in itertools.product(MODES, subjects):
            begin(f"running {subject.tokens} tokens ({mode})")
            rows.append(_row(subject, mode, seed, target))
    except RuntimeError as error:
        faults.append(str(error))
    if rows:
        _print_rows(rows)
    faults += [f"{row['mode']}, {row['tokens']} tokens: {failure}" for row in rows for failure in row["failures"]]
    verdict = _verdict(rows, faults)
    options.write_report(report, "run", chip, rows, **facts, verdict=verdict)
    out.print(f"Verdict: {verdict}", style="red" if faults else "green", soft_wrap=True)
    return not faults
