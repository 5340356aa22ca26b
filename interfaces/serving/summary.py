"""The log message that says which layers were replaced, and why the others were not."""

import itertools
import re
from typing import NamedTuple


class LayerReport(NamedTuple):
    ops: tuple[str, ...]
    notes: tuple[str, ...]


def layer_names(names: list[str]) -> str:
    """Names such as `model.layers.3.mlp` as `layers 3-45, 47`."""
    found = [re.search(r"\.(\d+)\.", name) for name in names]
    numbers = sorted(int(match[1]) for match in found if match)
    if len(numbers) < len(names):
        return ", ".join(names)
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    spans = (f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"{'layers' if len(numbers) > 1 else 'layer'} {', '.join(spans)}"


def summary(reports: dict[str, LayerReport]) -> str:
    replaced = sum(bool(report.ops) for report in reports.values())
    lines = [f"pypto-moe replaces {replaced} of {len(reports)} MoE layers"]
    for report in dict.fromkeys(reports.values()):
        names = [name for name in reports if reports[name] == report]
        lines.append(f"  {layer_names(names)}: {', '.join(report.ops) or 'stock'}")
        lines.extend(f"    {note}" for note in report.notes)
    return "\n".join(lines)
