"""Everything that can be checked of one kernel variant, with or without an NPU."""

import time
from dataclasses import dataclass, field
from typing import Any

import torch

from pypto_moe.interfaces.runtime import cpu
from pypto_moe.interfaces.runtime.launch import KernelError, Launch
from pypto_moe.kernels.tiling.problem import Problem
from pypto_moe.tools import accuracy, chip_rules, device
from pypto_moe.tools.accuracy import Accuracy
from pypto_moe.tools.workloads.base import Workload


@dataclass
class Verdict:
    failures: list[str] = field(default_factory=list)
    errors: dict[str, float] = field(default_factory=dict)
    workspace_bytes: int | None = None
    seconds: float = 0.0

    def add(self, result: Accuracy, prefix: str = "") -> None:
        self.errors |= {prefix + name: error.value for name, error in result.items()}
        self.failures += [prefix + failure for failure in accuracy.failures(result)]


def check_launch(launch: Launch, soc: str, nz: bool = True) -> tuple[list[str], int]:
    """Run the launch through interpreter, passes and chip rules. Returns what is wrong, and the workspace."""
    trace, compiled = cpu.verify(launch, soc, nz)
    failures = [f"log: {line}" for line in compiled.errors] + [
        f"passes: {text}" for text in compiled.checkpoint_failures
    ]
    return failures + chip_rules.violations(
        chip_rules.Program(soc, trace, compiled.instructions)
    ), compiled.workspace_bytes


def on_host(workload: Workload, soc: str, nz: bool = True, tilings: dict[Problem | None, Any] | None = None) -> Verdict:
    """`tilings` replace those that the public call would choose."""
    verdict, started = Verdict(), time.perf_counter()

    def check(launch: Launch) -> None:
        if tilings and launch.problem in tilings:
            launch = launch.with_tiling(tilings[launch.problem])
        failures, workspace = check_launch(launch, soc, nz)
        verdict.failures += failures
        verdict.workspace_bytes = max(verdict.workspace_bytes or 0, workspace)

    arguments = workload.arguments()
    try:
        verdict.add(workload.check_interpreted(arguments, workload.call_through(arguments, check, soc), soc))
    except KernelError as error:
        verdict.failures.append(str(error))
    verdict.seconds = time.perf_counter() - started
    return verdict


def on_device(workload: Workload, target: torch.device, nz: bool = True) -> Verdict:
    verdict, started = Verdict(), time.perf_counter()
    try:
        verdict.add(device.check_eager(workload, target, nz), "eager ")
        verdict.add(device.check_replay(workload, target), "replay ")
    except RuntimeError as error:
        verdict.failures.append(str(error))
    verdict.seconds = time.perf_counter() - started
    return verdict
