"""`pypto-moe bench`."""

import json
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich import box
from rich.table import Table

from pypto_moe.interfaces.runtime.cpu import pool
from pypto_moe.tools.bench import upstream
from pypto_moe.tools.common import options
from pypto_moe.tools.common.options import out
from pypto_moe.tools.workloads import measure
from pypto_moe.tools.workloads.base import CYCLES_PER_US, Workload

DEFAULT_TOKENS = {"fused_experts": (1, 16, 128, 1024), "grouped_matmul_finalize_routing": (72,)}
COLUMNS = {  # key: heading, format, divisor
    "tokens": ("tokens", ",.0f", 1),
    "cycles": ("cycles", ",.0f", 1),
    "us": ("us", ".1f", 1),
    "upstream_cycles": ("upstream", ",.0f", 1),
    "stock_cycles": ("torch_npu", ",.0f", 1),
    "speedup": ("gain", ".2f", 1),
    "unfused_cycles": ("unfused", ",.0f", 1),
    "floor_cycles": ("floor", ",.0f", 1),
    "bytes_moved": ("MB\nmoved", ".1f", 1e6),
    "compulsory_bytes": ("MB\nneeded", ".1f", 1e6),
    "host_us": ("host\nus", ".1f", 1),
}


def _row(subject: Workload, npu: torch.device | None, soc: str) -> dict[str, Any]:
    arguments = subject.arguments(values=False)
    row: dict[str, Any] = {"op": subject.op, "tokens": subject.tokens}
    row |= measure.measured(subject, npu) if npu else measure.modelled(subject, soc)
    row["us"] = round(row["cycles"] / CYCLES_PER_US, 2)
    row["floor_cycles"] = subject.floor_cycles(arguments)
    row["compulsory_bytes"] = subject.compulsory_bytes(arguments)
    row["upstream_cycles"] = upstream.cycles(subject) if soc == "910" and not npu else None
    rival = row["upstream_cycles"] or row.get("stock_cycles")
    row["speedup"] = round(rival / row["cycles"], 3) if rival else None
    return row


def _print_table(rows: list[dict[str, Any]], title: str) -> None:
    shown = {key: column for key, column in COLUMNS.items() if any(row.get(key) for row in rows)}
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    for heading, _, _ in shown.values():
        table.add_column(heading, justify="right", overflow="fold")
    for row in rows:
        table.add_row(
            *(format(row[key] / unit, spec) if row.get(key) else "-" for key, (_, spec, unit) in shown.items())
        )
    out.print(title)
    out.print(table)
    if gains := [row["speedup"] for row in rows if row["speedup"]]:
        out.print(f"Gain: {statistics.geometric_mean(gains):.2f}x in geometric mean, {min(gains):.2f}x at worst.")


def bench(
    op: options.Op = "moe_fusion",
    model: options.Model = None,
    tp: options.Tp = None,
    ep: options.Ep = None,
    quant: options.Quant = "w8a8",
    tokens: options.Tokens = None,
    gate_dtype: options.GateDtype = "fp32",
    input_dtype: options.InputDtype = None,
    soc: options.Soc = None,
    device: options.Device = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON list in place of the table.")] = False,
    host: Annotated[bool, typer.Option("--host", help="Also time our Python wrapper, up to PyPTO's launcher.")] = False,
    plot: Annotated[Path | None, typer.Option(help="Draw cycles against tokens into this picture.")] = None,
    trace: Annotated[
        Path | None, typer.Option(help="Draw the modelled swimlane into this picture, with a Perfetto file.")
    ] = None,
    report: options.Report = None,
) -> None:
    """Cycles for each token count: measured under graph replay on an NPU, and modelled without one."""
    counts = options.token_counts(tokens) if tokens else [16] if trace else DEFAULT_TOKENS.get(op, upstream.TOKENS)
    model = options.model_name(op, model)
    subjects = [options.workload(op, model, count, tp, gate_dtype, ep, quant, input_dtype) for count in counts]
    npu, chip = options.target(soc, device)
    options.require_writable(plot, trace, report)
    if plot or trace:
        from pypto_moe.tools.bench import pictures  # matplotlib is slow to import

        for path in filter(None, (plot, trace)):
            if path.suffix not in pictures.FORMATS:
                raise ValueError(f"a picture's name must end in {', '.join(pictures.FORMATS)}, got {path}")
    if trace and len(subjects) > 1:
        raise ValueError(f"--trace draws one run, so --tokens must be one count, got {tokens}")

    with options.progress() as progress, ThreadPoolExecutor(pool.MAX_WORKERS) as threads:
        # The current NPU belongs to this thread.
        results = (map if npu else threads.map)(lambda subject: _row(subject, npu, chip), subjects)
        rows = [
            row | {"model": model, "options": subjects[0].parallelism, "gate_dtype": gate_dtype}
            for row in progress.track(results, len(subjects), description=op)
        ]
    if host:
        rows = [
            row | {"host_us": round(measure.host_us(subject, npu), 1)}
            for row, subject in zip(rows, subjects, strict=True)
        ]

    title = f"{op}, {model} {subjects[0].parallelism}"
    source = f"measured on an Ascend {chip}" if npu else f"modelled for an Ascend {chip}, not device time"
    if as_json:
        print(json.dumps(rows, indent=1))
    else:
        _print_table(rows, f"{title}: {source}")
    options.write_report(report, "bench", chip, rows)
    if plot:
        pictures.plot(rows, f"{title} ({source})", plot)
    if trace:
        perfetto = pictures.swimlane(measure.profiles(subjects[0], chip), f"{title}, {counts[0]} tokens", trace)
        print(f"Wrote {trace} and {perfetto}", file=sys.stderr)
