"""The figures of each token count, and their table."""

import statistics
from typing import Any, NamedTuple

import torch
from rich import box
from rich.table import Table

from pypto_moe.kernels.chips import ASCEND_910, Chip
from pypto_moe.tools.bench import upstream
from pypto_moe.tools.common.options import out
from pypto_moe.tools.workloads import contest, measure
from pypto_moe.tools.workloads.base import Workload


class Column(NamedTuple):
    heading: str
    meaning: str


TIMES = {  # in cycles
    "cycles": Column("ours", "this op"),
    "spread_cycles": Column("spread", "from the 10th to the 90th percentile of that time"),
    "span_cycles": Column("span", "the same from its first task to its last, which is the closer guess for a chip"),
    "upstream_cycles": Column("upstream", "PyPTO's own example kernel"),
    "stock_cycles": Column("stock", "the stock ops that do the same work"),
    "stock_spread_cycles": Column("its spread", "the spread of that time. A difference within either spread is a tie"),
    "stock_without_shared_cycles": Column("no shared", "the stock ops if a second stream hides their shared expert"),
    "unfused_cycles": Column("unfused", "our gate, top-k and shared expert as separate launches"),
    "floor_cycles": Column("floor", "the least time that memory bandwidth and arithmetic allow"),
    "attainable_cycles": Column("attainable", "the floor, or the time that PyPTO's scheduler takes if that is more"),
}
HOST = {"host_us": Column("host", "our Python code in an eager call, measured on this machine")}
BYTES = {
    "bytes_moved": Column("MB moved", "all copies between device memory and the cores"),
    "compulsory_bytes": Column("MB needed", "the inputs, weights and results, each counted once"),
}
OTHERS = {
    "trips_built": Column(
        "rebuilt", "loop trips whose schedule a chip builds again at each replay. No time counts that"
    ),
    "speedup": Column("gain", "the time of upstream or of the stock ops, divided by ours"),
    "outcome": Column("outcome", "ours against the stock ops"),
}
COLUMNS = TIMES | HOST | OTHERS | BYTES
NUMBER_FORMATS = {"speedup": ".2f", "trips_built": ",.0f"}


def row_of(subject: Workload, npu: torch.device | None, chip: Chip) -> dict[str, Any]:
    arguments = subject.arguments(values=False)
    row: dict[str, Any] = {"op": subject.op, "tokens": subject.tokens}
    row |= measure.measured(subject, npu, chip) if npu else measure.modelled(subject, chip)
    row["us"] = round(row["cycles"] / chip.cycles_per_us, 2)
    row["variant_bytes"] = len({launch.kernel for launch in subject.launches(chip)}) * chip.variant_bytes
    row["floor_cycles"] = subject.floor_cycles(arguments, chip)
    row["attainable_cycles"] = subject.attainable_cycles(arguments, chip)
    row["compulsory_bytes"] = subject.compulsory_bytes(arguments)
    row["upstream_cycles"] = upstream.cycles(subject) if chip == ASCEND_910 and not npu else None
    rival = row["upstream_cycles"] or row.get("stock_cycles")
    is_comparable = rival and "stock_caveats" not in row  # even a loss would look smaller than it is
    row["speedup"] = round(rival / row["cycles"], 3) if is_comparable else None
    return row | {"note": subject.note} if subject.note else row


def _cell(row: dict[str, Any], key: str, chip: Chip) -> str:
    if isinstance(row.get(key), str):
        return row[key]
    unit = chip.cycles_per_us if key in TIMES else 1e6 if key in BYTES else 1
    return format(row[key] / unit, NUMBER_FORMATS.get(key, ",.1f")) if row.get(key) else "-"


def print_table(rows: list[dict[str, Any]], title: str, chip: Chip) -> None:
    shown = {key: column for key, column in COLUMNS.items() if any(row.get(key) for row in rows)}
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    for heading in ("tokens", *(column.heading for column in shown.values())):
        table.add_column(heading, justify="right", overflow="fold")
    for row in rows:
        table.add_row(f"{row['tokens']:,}", *(_cell(row, key, chip) for key in shown))
    out.print(title)
    out.print(table)
    out.print("\nAll times are in microseconds.")
    for column in shown.values():
        out.print(f"  {column.heading:<11}{column.meaning}", soft_wrap=True)
    for note in contest.notes(rows):
        out.print(note, soft_wrap=True)
    if gains := [row["speedup"] for row in rows if row["speedup"]]:
        out.print(f"Gain: {statistics.geometric_mean(gains):.2f}x in geometric mean, {min(gains):.2f}x at worst.")
