"""`run` of an op on an NPU: is the installation sound, is the op right, and is it faster than the stock ops?"""

import dataclasses
import functools
import itertools
from pathlib import Path
from typing import Any

import torch

from pypto_moe.interfaces.runtime import npu
from pypto_moe.interfaces.runtime.npu import compiles, schedules
from pypto_moe.interfaces.weights import widening_pays
from pypto_moe.kernels.chips import Chip
from pypto_moe.tools.common import options
from pypto_moe.tools.common.options import out
from pypto_moe.tools.doctor.command import show
from pypto_moe.tools.doctor.findings import findings
from pypto_moe.tools.run import launch_costs, verdict
from pypto_moe.tools.run.runs import Row, row_of, title
from pypto_moe.tools.workloads import contest, device
from pypto_moe.tools.workloads.base import Workload

# Three variants for graphs, three widened, one for eager calls and three of the empty kernel, at 10 to 30 s each.
TOKENS = (1, 16, 64)
MOST_WIDENED_TOKENS = 64  # beyond decode, a 16-bit matmul's arithmetic outweighs the stages that widening saves


def _widened(subject: Workload) -> Workload | None:
    """The form with a widened shared expert, where that may win under replay."""
    if subject.quant != "w8a8" or "widened" not in subject.quants or subject.tokens > MOST_WIDENED_TOKENS:
        return None
    sizes = subject.arguments(values=False)
    shared = sizes.get("shared_w2", sizes["w2"])
    return (
        dataclasses.replace(subject, quant="widened") if shared is not None and widening_pays(*shared.shape) else None
    )


def _compile(subjects: list[Workload], target: torch.device) -> dict[str, Any]:
    """Before any stock op, whose code takes device memory too."""
    before, workspace = npu.bytes_outside_torch(), 0
    for subject in (*subjects, *filter(None, map(_widened, subjects))):
        arguments = subject.to_device(subject.arguments(), target)
        for is_captured in (True, False) if subject in subjects else (True,):
            with schedules.as_captured(is_captured):
                workspace = max(workspace, npu.peak_bytes(functools.partial(subject.call, arguments)))
    taken = npu.bytes_outside_torch() - before
    return {"compile_seconds": list(compiles.seconds), "variant_bytes": taken, "workspace_bytes": workspace}


def _describe_compiles(memory: dict[str, Any]) -> str:
    total, own = len(compiles.seconds), len(memory["compile_seconds"])
    return (
        f"Compiled {total} variants in {sum(compiles.seconds):.0f} s: {own} of the op, and {total - own} of an empty "
        f"kernel. Those of the op hold {memory['variant_bytes'] / 1e6:,.0f} MB of the NPU, and a call borrows up to "
        f"{memory['workspace_bytes'] / 1e6:,.0f} MB more from torch."
    )


def _row(subject: Workload, replayed: bool, seed: int, target: torch.device) -> Row:
    check = device.check_replay if replayed else device.check_eager
    errors, others = check(subject, target, seed=seed), {}
    if replayed and (widened := _widened(subject)):
        errors |= {f"widened {name}": error for name, error in check(widened, target, seed=seed).items()}
        others[contest.WIDENED] = contest.our_side(widened, target, seed)
    row = row_of(subject.tokens, errors) | contest.hold(subject, target, replayed, seed, others)
    if row["failures"]:
        row |= dict.fromkeys(row.keys() & {"outcome", "outcome_without_shared"}, verdict.WRONG)
    texts = {"no_golden": subject.why_no_golden, "no_golden_top_k": subject.why_no_golden_top_k, "note": subject.note}
    return row | {key: text for key, text in texts.items() if text}


def run(subjects: list[Workload], model: str, seed: int, target: torch.device, chip: Chip, report: Path | None) -> bool:
    """Whether all is well. The report is written after each step, since a chip that hangs must not take it along."""
    rows: list[Row] = []
    facts: dict[str, Any] = {"op": subjects[0].op, "model": model, "options": subjects[0].parallelism, "doctor": []}
    facts |= {"gate_dtype": options.dtype_name(subjects[0].gate_dtype), "cube_cores": chip.cube_cores}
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
        facts["memory"] = _compile(subjects, target)
        (empty := launch_costs.LaunchCosts(target, chip)).compile()
        facts["variants"] = len(compiles.seconds)
        out.print(_describe_compiles(facts["memory"]), soft_wrap=True)
        begin("timing an empty launch")
        facts["launch_costs"] = costs = empty.measure()
        out.print(launch_costs.describe(costs), soft_wrap=True)
        for mode, subject in itertools.product(verdict.MODES, subjects):
            begin(f"running {subject.tokens} tokens ({mode})")
            replayed = mode == "replay"
            shared = {"mode": mode, "empty_us": costs["empty_us" if replayed else "eager_empty_us"]}
            rows.append(shared | _row(subject, replayed, seed, target))
    except RuntimeError as error:
        faults.append(str(error))
    if rows:
        verdict.print_rows(rows)
    faults += [f"{row['mode']}, {row['tokens']} tokens: {failure}" for row in rows for failure in row["failures"]]
    text = verdict.verdict(rows, faults)
    options.write_report(report, "run", chip, rows, **facts, verdict=text)
    out.print(f"Verdict: {text}", style="red" if faults else "green", soft_wrap=True)
    return not faults
