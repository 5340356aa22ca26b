"""The figures of each token count, and their table."""

import statistics
from typing import Any

import torch
from rich import box
from rich.table import Table

from pypto_moe.kernels.chips import ASCEND_910, Chip
from pypto_moe.tools.bench import upstream
from pypto_moe.tools.common.options import out
from pypto_moe.tools.workloads import measure
from pypto_moe.tools.workloads.base import Workload

COLUMNS = {  # key: heading, format, divisor
    "tokens": ("tokens", ",.0f", 1),
    "cycles": ("cycles", ",.0f", 1),
    "us": ("us", ".1f", 1),
    "upstream_cycles": ("upstream", ",.0f", 1),
    "stock_cycles": ("torch_npu", ",.0f", 1),
    "speedup": ("gain", ".2f", 1),
    "unfused_cycles": ("unfused", ",.0f", 1),
    "floor_cycles": ("floor", ",.0f", 1),
    "attainable_cycles": ("attain-\nable", ",.0f", 1),
    "bytes_moved": ("MB\nmoved", ".1f", 1e6),
    "compulsory_bytes": ("MB\nneeded", ".1f", 1e6),
    "host_us": ("host\nus", ".1f", 1),
}


def row_of(subject: Workload, npu: torch.device | None, chip: Chip) -> dict[str, Any]:
    arguments = subject.arguments(values=False)
    row: dict[str, Any] = {"op": subject.op, "tokens": subject.tokens}
    row |= measure.measured(subject, npu, chip) if npu else measure.modelled(subject, chip)
    row["us"] = round(row["cycles"] / chip.cycles_per_us, 2)
    row["floor_cycles"] = subject.floor_cycles(arguments, chip)
    row["attainable_cycles"] = subject.attainable_cycles(arguments, chip)
    row["compulsory_bytes"] = subject.compulsory_bytes(arguments)
    row["upstream_cycles"] = upstream.cycles(subject) if chip == ASCEND_910 and not npu else None
    rival = row["upstream_cycles"] or row.get("stock_cycles")
    row["speedup"] = round(rival / row["cycles"], 3) if rival else None
    return row | {"note": subject.note} if subject.note else row


def print_table(rows: list[dict[str, Any]], title: str) -> None:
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
    failures = [f"No torch_npu time: {row['stock_error']}" for row in rows if "stock_error" in row]
    for note in dict.fromkeys(filter(None, [rows[0].get("note"), *rows[0].get("stock_caveats", ()), *failures])):
        out.print(note, soft_wrap=True)
    if gains := [row["speedup"] for row in rows if row["speedup"]]:
        out.print(f"Gain: {statistics.geometric_mean(gains):.2f}x in geometric mean, {min(gains):.2f}x at worst.")
