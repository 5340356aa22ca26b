"""Modelled cycles, device time and host time of a workload."""

import statistics
import time
from typing import Any

import torch

from pypto_moe.interfaces.cpu import host
from pypto_moe.interfaces.cpu.results import Profile
from pypto_moe.interfaces.runtime import dispatch
from pypto_moe.interfaces.runtime.launch import Launch
from pypto_moe.interfaces.runtime.npu import compiles, launcher
from pypto_moe.interfaces.runtime.npu.schedules import as_captured
from pypto_moe.kernels.catalog import DECODE_LAYER
from pypto_moe.kernels.chips import ASCEND_910, Chip
from pypto_moe.tools.workloads import contest, timing, unused_places
from pypto_moe.tools.workloads.base import Arguments, Workload
from pypto_moe.tools.workloads.layer import MoeLayer


def modelled_launches(workload: Workload, chip: Chip = ASCEND_910, arguments: Arguments | None = None) -> list[Launch]:
    """The launches of the public call, each with the values that its loops depend on."""
    launches = []

    def record(launch: Launch) -> None:
        launches.append(launch)
        workload.prepare_for_model(launch)
        if launch.kernel.plans:  # the cost model sees the values of inputs, but none that a kernel computes
            host.run(launch)

    workload.call_through(arguments or workload.arguments(values=False), record, chip)
    return launches


def profile(workload: Workload, launch: Launch, chip: Chip) -> Profile:
    modelled = host.model(launch, chip)
    if launch.kernel != DECODE_LAYER:
        return modelled
    return unused_places.left_out(modelled, launch.tiling, workload.used_experts(), chip)


def profiles(workload: Workload, chip: Chip = ASCEND_910) -> list[Profile]:
    return [profile(workload, launch, chip) for launch in modelled_launches(workload, chip)]


def cycles(workload: Workload, chip: Chip = ASCEND_910) -> int:
    return sum(profile.cycles for profile in profiles(workload, chip))


def modelled(workload: Workload, chip: Chip = ASCEND_910) -> dict[str, Any]:
    runs = profiles(workload, chip)
    spared = sum(run.spared_cycles for run in runs)
    row = {
        "source": "cost_model",
        "cycles": sum(run.cycles for run in runs),
        "span_cycles": sum(run.span for run in runs),
        "launches": len(runs),
        "trips_built": sum(run.trips_built for run in runs),
        "reads_on_control_cpu": any(run.reads_on_control_cpu for run in runs),
        "tasks": sum(len(run.tasks) for run in runs),
        "bytes_moved": sum(run.bytes_moved for run in runs),
        "workspace_bytes": max(run.workspace_bytes for run in runs),
        "unfused_cycles": sum(cycles(part, chip) for part in workload.unfused()) or None,
    }
    return row | {"uncorrected_cycles": spared + sum(run.cycles for run in runs)} if spared else row


def require_timeable(workload: Workload) -> None:
    if isinstance(workload, MoeLayer) and workload.routing == "skewed":
        raise ValueError(
            "--routing skewed cannot be timed for moe_layer on an NPU, where its gate chooses the experts. "
            "Use --op fused_experts, or model it with --soc."
        )


def replay_us(workload: Workload, target: torch.device) -> float:
    sides = {contest.OURS: contest.our_side(workload, target)}
    return timing.under_replay(sides, target, timing.fillers_needed(workload))[contest.OURS].us


def measured(workload: Workload, target: torch.device, chip: Chip) -> dict[str, Any]:
    require_timeable(workload)
    parts = [contest.our_side(part, target) for part in workload.unfused()]
    others = {"unfused": lambda: [part() for part in parts]} if parts else {}
    row: dict[str, Any] = {"source": "device", "unfused_cycles": None}
    for key, value in contest.hold(workload, target, replayed=True, others=others).items():
        is_time = key.rpartition("_")[2] == "us"
        row |= {key.removesuffix("us") + "cycles": round(value * chip.cycles_per_us)} if is_time else {key: value}
    return row


def host_us(workload: Workload, target: torch.device | None, chip: Chip) -> float:
    """Median time of an eager call, up to where PyPTO takes over. Without an NPU, it lacks torch_npu's queries."""
    arguments = workload.to_device(workload.arguments(values=False), target or "cpu")
    compiles.redirect_output()
    samples = []
    with dispatch.intercept(lambda launch: launcher.prepare(launch, chip, rehearses=False), chip), as_captured(False):
        for _ in range(2000):
            started = time.perf_counter()
            workload.call(arguments)
            samples.append(time.perf_counter() - started)
    return statistics.median(samples) * 1e6
