"""Which way a kind of layer takes for each batch."""

import bisect
import itertools
import statistics
from collections.abc import Callable, Collection, Hashable, Sequence

from pypto_moe.interfaces.serving.trial import STOCK, WIDENED

EAGER, REPLAY = "eager", "replay"
MARGIN = 0.01  # of the stock layer's time. A smaller gain may be noise

Times = dict[str, float]  # microseconds, by way
Timings = dict[str, dict[int, Times]]  # by EAGER or REPLAY, and by tokens


def winner(*rows: Times) -> str:
    """The fastest of the ways that beat the stock one in each of the rows."""
    better = [way for way in rows[0] if all(way in row and row[way] < (1 - MARGIN) * row[STOCK] for row in rows)]
    return min(better, key=lambda way: sum(row[way] for row in rows), default=STOCK)


def _share(rows: list[Times], without: str) -> float:
    """The mean share of the stock time that is left if each row takes its fastest way but this one."""
    return statistics.fmean(min(row[way] for way in row if way != without) / row[STOCK] for row in rows)


def eligible(timings: Timings, ways: Sequence[str], token_range: Callable[[str, int], Hashable]) -> Timings:
    """The timings of those ways that may serve. In each range of tokens, that is WIDENED or its W8A8 twin, not both.

    Each would take a compiled variant of its own. The copy takes memory too, so it must beat its twin by the margin.
    """
    if WIDENED not in ways[1:]:
        return timings
    twin = ways[ways.index(WIDENED) - 1]
    kept: Timings = {how: {} for how in timings}
    for how, timed in timings.items():
        for tokens, times in timed.items():
            rows = [row for size, row in timed.items() if token_range(how, size) == token_range(how, tokens)]
            loser = twin if _share(rows, without=twin) < (1 - MARGIN) * _share(rows, without=WIDENED) else WIDENED
            kept[how][tokens] = {way: us for way, us in times.items() if way != loser}
    return kept


class _Ranges:
    """A size between two timed ones is ours only if both of those are."""

    def __init__(self, timed: dict[int, Times]) -> None:
        self.ends: list[int] = []
        self.ways: list[str] = []
        below: list[Times] = []
        for tokens, times in sorted(timed.items()):
            self.ends += [tokens - 1, tokens]
            self.ways += [winner(*below, times), winner(times)]
            below = [times]
        self.ways.append(STOCK)  # beyond the last

    def __getitem__(self, tokens: int) -> str:
        return self.ways[bisect.bisect_left(self.ends, tokens)]


class Choices:
    def __init__(self, default: str, stock_modes: Collection[str] = (), timings: Timings | None = None) -> None:
        """Graphs of the `stock_modes` stay stock. Without timings, all else takes the default way."""
        self.default, self.stock_modes = default, stock_modes
        self.ranges = {how: _Ranges(timed) for how, timed in (timings or {}).items()}

    def __call__(self, tokens: int, graph_mode: str) -> str:
        if graph_mode in self.stock_modes:
            return STOCK
        return self.ranges[EAGER if graph_mode == "NONE" else REPLAY][tokens] if self.ranges else self.default


def table(timings: Timings, choice: Timings) -> str:
    """`choice` has the `eligible` ones."""
    rows = [(how, tokens, times) for how, timed in timings.items() for tokens, times in sorted(timed.items())]
    lines = [f"{'tokens':>15}{''.join(f'{way:>10}' for way in rows[0][2])}  chosen"]
    for how, tokens, times in rows:
        figures = "".join(f"{us:>10.1f}" for us in times.values())
        lines.append(f"  {how:<6}{tokens:>7}{figures}  {winner(choice[how][tokens])}")
    return "\n".join(lines)


def ever_wins(timings: Timings) -> bool:
    return any(winner(times) != STOCK for timed in timings.values() for times in timed.values())


def notes(timings: Timings) -> list[str]:
    """For the summary."""
    wins = {how: sum(winner(times) != STOCK for times in timed.values()) for how, timed in timings.items() if timed}
    return [f"faster, and so used, at {count} of {len(timings[how])} {how} sizes" for how, count in wins.items()]


def sizes_of(way: str, timings: Timings) -> dict[str, list[int]]:
    """The timed sizes at which a way serves, or beside which it does."""
    sizes: dict[str, list[int]] = {}
    for how, timed in timings.items():
        ends, ranges = sorted(timed), _Ranges(timed)
        gaps = [
            (low, high) for low, high in itertools.pairwise([0, *ends]) if high - low > 1 and ranges[high - 1] == way
        ]
        beside = {end for gap in gaps for end in gap if how == EAGER}  # only timed sizes are captured
        sizes[how] = [tokens for tokens in ends if ranges[tokens] == way or tokens in beside]
    return sizes
