"""What PyPTO's launch and a loop trip cost on this chip, from a kernel that does next to nothing."""

import functools

import torch

from pypto_moe.interfaces.ops import launches
from pypto_moe.interfaces.runtime import dispatch
from pypto_moe.interfaces.runtime.launch import Launch, dummy_value
from pypto_moe.interfaces.runtime.npu import compiles, variants
from pypto_moe.interfaces.runtime.tilings import Choice
from pypto_moe.kernels.catalog import EMPTY
from pypto_moe.kernels.chips import Chip
from pypto_moe.kernels.tiling.classes import RouterTiling
from pypto_moe.kernels.tiling.problem import Problem
from pypto_moe.kernels.tiling.table import NEVER_EARLY, Scheduling
from pypto_moe.tools.workloads import timing
from pypto_moe.tools.workloads.timing import Call

TRIPS = 64  # about as many as the routed experts have at decode


def empty_launch(target: torch.device, chip: Chip, trips: int, is_kept: bool, early_mode: int | None = None) -> Launch:
    tensors = {name: torch.zeros(trips, 8, device=target) for name in ("x", "out")}
    scheduling = Scheduling(launch_early_mode=early_mode)
    choice = Choice(chip, Problem(EMPTY.name, TRIPS), RouterTiling(block=1), "default", scheduling)
    return Launch(EMPTY, tensors | {"dummy_value": dummy_value(target)}, {"keeps_schedule": is_kept}, choice)


class LaunchCosts:
    def __init__(self, target: torch.device, chip: Chip) -> None:
        compiles.redirect_output()
        # Trips are timed without the early start, behind which the building of their schedule could hide.
        late = NEVER_EARLY if "launch_early_mode" in variants.allowed(EMPTY, chip) else None
        cases = {
            "kept": (1, True, late),
            "kept trips": (TRIPS, True, late),
            "rebuilt": (1, False, late),
            "rebuilt trips": (TRIPS, False, late),
        } | ({"early": (1, True, None)} if late else {})
        self.target = target
        self.calls: dict[str, Call] = {
            name: functools.partial(dispatch.run, empty_launch(target, chip, *case), launches.run_on_cpu)
            for name, case in cases.items()
        }

    def compile(self) -> None:
        for call in self.calls.values():
            call()

    def measure(self) -> dict[str, float]:
        """The report's `launch_costs`."""
        us = {name: time.us for name, time in timing.under_replay(self.calls, self.target).items()}
        empty = {"empty_us": us["kept"]}
        if "early" in us:
            empty = {"empty_us": us["early"], "empty_without_early_start_us": us["kept"]}
        trips = {f"{name}_trip_us": (us[f"{name} trips"] - us[name]) / (TRIPS - 1) for name in ("rebuilt", "kept")}
        eager = timing.eagerly({"empty": self.calls["rebuilt"]})["empty"]  # eager calls keep no schedule
        return empty | {"eager_empty_us": eager.us} | trips


def describe(costs: dict[str, float]) -> str:
    late = costs.get("empty_without_early_start_us")
    early = "" if late is None else f" with PyPTO's early start, {late:.1f} us without it"
    return (
        f"An empty launch takes {costs['empty_us']:.1f} us under replay{early}, and {costs['eager_empty_us']:.1f} us "
        f"eagerly.\nA loop trip adds {costs['rebuilt_trip_us']:.2f} us if its schedule is rebuilt at each replay, and "
        f"{costs['kept_trip_us']:.2f} us if it is kept."
    )
