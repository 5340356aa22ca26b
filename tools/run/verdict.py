"""What `run` prints of its rows on an NPU: their table, and the verdict."""

from collections.abc import Iterable

from rich import box
from rich.table import Table

from pypto_moe.tools.common.options import out
from pypto_moe.tools.run.runs import Row
from pypto_moe.tools.workloads import contest

TIMES = {"": "ours", "widened_": "ours, widened", "stock_": "stock", "stock_without_shared_": "stock without shared"}
MODES = {"replay": "Under replay", "eager": "Eagerly"}
WITHOUT_GOLDEN = {
    "no_golden": "Checked against our reference alone",
    "no_golden_top_k": "The top-k is checked against our reference alone",
}
WRONG = "wrong result"  # in the place of an outcome


def _time(row: Row, prefix: str) -> str:
    return f"{row[prefix + 'us']:.1f} ({row[prefix + 'spread_us']:.1f})" if prefix + "us" in row else "-"


def print_rows(rows: list[Row]) -> None:
    shown = {prefix: heading for prefix, heading in TIMES.items() if any(prefix + "us" in row for row in rows)}
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    for heading in ("mode", "tokens", *shown.values(), "outcome", "worst error"):
        table.add_column(heading, justify="right", overflow="fold")
    for row in rows:
        times = (_time(row, prefix) for prefix in shown)
        table.add_row(row["mode"], str(row["tokens"]), *times, row["outcome"], f"{max(row['errors'].values()):.1e}")
    out.print(table)
    out.print("Times are in microseconds, with their spread in brackets. A difference within the spread is a tie.")
    alone = [f"{opening}: {row[key]}" for row in rows for key, opening in WITHOUT_GOLDEN.items() if key in row]
    for note in [*dict.fromkeys(alone or ["Checked against our reference and torch_npu."]), *contest.notes(rows)]:
        out.print(note, soft_wrap=True)


def _at(rows: Iterable[Row]) -> str:
    counts = ", ".join(str(row["tokens"]) for row in rows)
    return f"at {counts} token{'' if counts == '1' else 's'}"


def _by_value(rows: list[Row], key: str) -> str:
    names = dict.fromkeys(row[key] for row in rows)
    return "; ".join(f"{name} {_at(row for row in rows if row[key] == name)}" for name in names)


def _second_stream(rows: list[Row]) -> list[str]:
    """Only where it changes an outcome, since it can only make the rival faster."""
    changed = [row for row in rows if row.get("outcome_without_shared", row["outcome"]) != row["outcome"]]
    if not changed:
        return []
    return [f"If a second stream hides all of the stock shared expert: {_by_value(changed, 'outcome_without_shared')}."]


def _form(rows: list[Row]) -> list[str]:
    tried = [row for row in rows if "widened_us" in row]
    return [f"The form of our shared expert to use under replay: {_by_value(tried, 'form')}."] if tried else []


def verdict(rows: list[Row], faults: list[str]) -> str:
    if faults:
        return f"FAILED. {'; '.join(faults)}"
    sentences = ["The results are right."]
    for mode, opening in MODES.items():
        own = [row for row in rows if row["mode"] == mode]
        sentences += [f"{opening}: {_by_value(own, 'outcome')}.", *_second_stream(own)]
    return " ".join(sentences + _form(rows))
