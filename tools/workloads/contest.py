"""Our op beside its rival on an NPU: their times, and who wins."""

from collections.abc import Mapping
from enum import Enum
from typing import Any

import torch

from pypto_moe.tools.workloads import timing
from pypto_moe.tools.workloads.base import Workload
from pypto_moe.tools.workloads.rivals import Rival, rival_of
from pypto_moe.tools.workloads.timing import Call, Time

OURS, WIDENED, STOCK, WITHOUT_SHARED = "ours", "widened", "stock", "stock_without_shared"


class Outcome(Enum):
    WIN = "win"
    TIE = "tie"
    LOSS = "loss"
    NOT_COMPARABLE = "not comparable"


def outcome(ours: Time, stock: Time | None, is_fair: bool = True) -> Outcome:
    """A rival that is not fair is slower than vLLM-Ascend, so only a loss to it proves anything."""
    if stock and stock.beats(ours):
        return Outcome.LOSS
    if not (stock and is_fair):
        return Outcome.NOT_COMPARABLE
    return Outcome.WIN if ours.beats(stock) else Outcome.TIE


def our_side(workload: Workload, target: torch.device, seed: int = 0) -> Call:
    return timing.rotating(workload, workload.arguments(seed), target, workload.call)


def _stock_side(rival: Rival, target: torch.device, seed: int) -> Call:
    return timing.rotating(rival.workload, rival.arguments(seed), target, rival.call)


def _figures(times: Mapping[str, Time]) -> dict[str, float]:
    return {
        key if name == OURS else f"{name}_{key}": us
        for name, time in times.items()
        for key, us in time._asdict().items()
    }


def hold(
    subject: Workload, target: torch.device, replayed: bool, seed: int = 0, others: Mapping[str, Call] | None = None
) -> dict[str, Any]:
    """The keys of a report's row. `others` take their turns too, and one named `WIDENED` may stand for us."""
    sides = {OURS: our_side(subject, target, seed), **(others or {})}
    rival = None if subject.why_no_rival else rival_of(subject)
    rivals = {STOCK: rival} if rival else {}
    if rival and (shorter := rival.without_shared_expert()):
        rivals[WITHOUT_SHARED] = shorter
    sides |= {name: _stock_side(each, target, seed) for name, each in rivals.items()}
    fillers = max(map(timing.fillers_needed, [subject, *(each.workload for each in rivals.values())]))
    times = timing.under_replay(sides, target, fillers) if replayed else timing.eagerly(sides)

    widens = WIDENED in times and times[WIDENED].beats(times[OURS])  # its copy takes memory, so a tie is not enough
    best, is_fair = times[WIDENED if widens else OURS], not (rival and rival.missing)
    row: dict[str, Any] = {"form": "widened" if widens else subject.quant, **_figures(times)}
    row["weight_copies"] = timing.weight_copies(subject, subject.arguments(values=False))
    row["outcome"] = outcome(best, times.get(STOCK), is_fair).value
    if WITHOUT_SHARED in times:
        row["outcome_without_shared"] = outcome(best, times[WITHOUT_SHARED], is_fair).value
    if rival is None:
        return row | {"stock_error": subject.why_no_rival}
    lists = {"stock_caveats": rival.caveats, "vllm_kernels": rival.vllm_kernels}
    return row | {key: value for key, value in lists.items() if value}


def notes(rows: list[dict[str, Any]]) -> list[str]:
    """What a reader of these rows must know about the work and the rival."""
    own = [row["note"] for row in rows if "note" in row]
    absent = [f"No stock time: {row['stock_error']}" for row in rows if "stock_error" in row]
    used = dict.fromkeys(name for row in rows for name in row.get("vllm_kernels", ()))
    kernels = [f"The stock time includes vLLM-Ascend's own {', '.join(used)}."] if used else []
    caveats = [text for row in rows for text in row.get("stock_caveats", ())]
    return list(dict.fromkeys([*own, *absent, *kernels, *caveats]))
