"""The speed plot and the per-core swimlane."""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

from pypto_moe.interfaces.cpu.results import Profile, Task
from pypto_moe.interfaces.runtime.files import write_atomically
from pypto_moe.kernels.chips import Chip

FORMATS = (".png", ".svg", ".pdf")
CORE_NAMES = {"AIC": "cube", "AIV": "vector"}
SERIES = {
    "upstream_cycles": ("PyPTO's example kernel", "#c0504d", "s-"),
    "stock_cycles": ("stock ops", "#c0504d", "s-"),
    "unfused_cycles": ("our three launches", "#e0a030", "^-"),
    "cycles": ("pypto-moe", "#1f6fb4", "o-"),
    "attainable_cycles": ("attainable floor (with the scheduler)", "#777777", ":"),
    "floor_cycles": ("floor (memory or arithmetic)", "#777777", "--"),
}

# A vector stage is named after the first of these that one of its instructions starts with.
VECTOR_WORK = {
    "BITSORT": "top-k or sort",
    "CUM_SUM": "count tokens",
    "SCATTER": "count tokens",
    "EXP": "activation",
    "GATHER": "gather rows",
    "ABS": "quantise",
    "MUL": "scale",
    "ADD": "add",
    "CAST": "cast",
}


def _stage_name(task: Task) -> str:
    codes = task.opcodes - {"EXPAND"}  # a broadcast, which is no EXP
    works = (work for start, work in VECTOR_WORK.items() if any(code.startswith(start) for code in codes))
    return f"{task.stage + 1}. {'matmul' if task.core_type == 'AIC' else next(works, 'copy')}"


def _colour(task: Task) -> Any:
    return colormaps["tab20"](task.stage * 2 % 20 + task.stage // 10 % 2)


def _save(figure: Figure, path: Path) -> None:
    picture = io.BytesIO()
    figure.savefig(picture, format=path.suffix[1:], dpi=110)
    write_atomically(path, picture.getvalue())


def plot(rows: list[dict[str, Any]], title: str, path: Path) -> None:
    figure = Figure(figsize=(8, 4.6), layout="constrained")
    axes = figure.subplots()
    for key, (label, colour, style) in SERIES.items():
        if key == "stock_cycles" and any("stock_caveats" in row for row in rows):
            label += " (vLLM-Ascend is faster)"
        if points := sorted((row["tokens"], row[key]) for row in rows if row.get(key)):
            axes.loglog(*zip(*points, strict=True), style, color=colour, label=label, markersize=4)
    ticks = [tokens for tokens in sorted({row["tokens"] for row in rows}) if len(rows) < 8 or tokens.bit_count() == 1]
    axes.set_xticks(ticks, map(str, ticks))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_minor_formatter(NullFormatter())
    kind = "modelled" if rows[0]["source"] == "cost_model" else "measured"
    axes.set(xlabel="tokens", ylabel=f"{kind} cycles (lower is better)")
    axes.set_title(title, wrap=True)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize="small")
    _save(figure, path)


def _one_after_another(profiles: list[Profile]) -> Iterator[Task]:
    cycles = stages = 0
    for profile in profiles:
        for task in profile.tasks:
            yield task._replace(start=task.start + cycles, end=task.end + cycles, stage=task.stage + stages)
        cycles += profile.cycles
        stages += len({task.stage for task in profile.tasks})


def swimlane(profiles: list[Profile], chip: Chip, title: str, path: Path) -> Path:
    """Draw each core's tasks, and write them beside the picture for ui.perfetto.dev. Returns that file."""
    tasks = list(_one_after_another(profiles))
    total = sum(profile.cycles for profile in profiles)
    figure = Figure(figsize=(10, 6), layout="constrained")
    for axes, (core_type, name) in zip(
        figure.subplots(2, sharex=True, height_ratios=(1, 2)), CORE_NAMES.items(), strict=True
    ):
        own = [task for task in tasks if task.core_type == core_type]
        colours = list(map(_colour, own))
        axes.barh([t.core for t in own], [t.end - t.start for t in own], left=[t.start for t in own], color=colours)
        axes.set(ylabel=f"{name} core", xlim=(0, total))
        axes.invert_yaxis()
    axes.set_xlabel("modelled cycles")
    stages = {task.stage: Patch(color=_colour(task), label=_stage_name(task)) for task in tasks}
    figure.legend(handles=list(stages.values()), loc="outside right center", title="Stage", frameon=False)
    figure.suptitle(f"{title}: {total:,} modelled cycles, {len(tasks)} tasks", wrap=True)
    _save(figure, path)

    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": f"{name} cores (modelled)"}}
        for pid, name in enumerate(CORE_NAMES.values(), 1)
    ]
    for task in tasks:
        place = {"pid": 1 + list(CORE_NAMES).index(task.core_type), "tid": task.core + 1}
        span = {"ts": task.start / chip.cycles_per_us, "dur": (task.end - task.start) / chip.cycles_per_us}
        events.append({"ph": "X", "name": _stage_name(task), **place, **span})
    perfetto = path.with_suffix(".perfetto.json")
    write_atomically(perfetto, json.dumps({"traceEvents": events}).encode())
    return perfetto
