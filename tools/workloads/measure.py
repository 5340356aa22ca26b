"""Modelled cycles, device time and host time of a workload."""

import statistics
import time
from typing import Any

import torch

from pypto_moe.interfaces.cpu import host
from pypto_moe.interfaces.cpu.results import Profile
from pypto_moe.interfaces.runtime import dispatch
from pypto_moe.interfaces.runtime.launch import Launch
from pypto_moe.kernels.chips import ASCEND_910, Chip
from pypto_moe.tools.workloads import device
from pypto_moe.tools.workloads.base import Arguments, Workload


def modelled_launches(workload: Workload, chip: Chip = ASCEND_910, arguments: Arguments | None = None) -> list[Launch]:
    """The launches of the public call, each with the values that its loops depend on."""
    launches = []

    def record(launch: Launch) -> None:
        launches.append(launch)
        if launch.kernel.plans:  # the cost model sees the values of inputs, but none that a kernel computes
            host.run(launch)

    workload.call_through(arguments or workload.arguments(values=False), record, chip)
    return launches


def profiles(workload: Workload, chip: Chip = ASCEND_910) -> list[Profile]:
    return [host.model(launch, chip) for launch in modelled_launches(workload, chip)]


def cycles(workload: Workload, chip: Chip = ASCEND_910) -> int:
    return sum(profile.cycles for profile in profiles(workload, chip))


def modelled(workload: Workload, chip: Chip = ASCEND_910) -> dict[str, Any]:
    runs = profiles(workload, chip)
    return {
        "source": "cost_model",
        "cycles": sum(run.cycles for run in runs),
        "launches": len(runs),
        "tasks": sum(len(run.tasks) for run in runs),
        "bytes_moved": sum(run.bytes_moved for run in runs),
        "workspace_bytes": max(run.workspace_bytes for run in runs),
        "unfused_cycles": sum(cycles(part, chip) for part in workload.unfused()) or None,
    }


def replay_us(workload: Workload, target: torch.device) -> float:
    arguments = workload.to_device(workload.arguments(), target)
    return device.replay_us(lambda: workload.call(arguments))


def measured(workload: Workload, target: torch.device, chip: Chip) -> dict[str, Any]:
    row: dict[str, Any] = {
        "source": "device",
        "cycles": round(replay_us(workload, target) * chip.cycles_per_us),
        "unfused_cycles": round(sum(replay_us(part, target) for part in workload.unfused()) * chip.cycles_per_us)
        or None,
    }
    if (rival := workload.for_stock()) is None:
        return row
    try:
        arguments = rival.to_device(rival.arguments(), target)
        row["stock_cycles"] = round(device.stock_us(rival, arguments) * chip.cycles_per_us)
    except RuntimeError as error:  # the stock ops take fewer shapes than ours
        row["stock_error"] = str(error)
    return row


def host_us(workload: Workload, target: torch.device | None = None) -> float:
    """Median time from the public call to the point where PyPTO's launcher would take over."""
    arguments = workload.to_device(workload.arguments(values=False), target or "cpu")
    samples = []
    with dispatch.intercept(lambda launch: None):
        for _ in range(2000):
            started = time.perf_counter()
            workload.call(arguments)
            samples.append(time.perf_counter() - started)
    return statistics.median(samples) * 1e6
