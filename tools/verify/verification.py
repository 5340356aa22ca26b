"""Everything that can be checked of one kernel variant, with or without an NPU."""

import contextlib
import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch

from pypto_moe.interfaces.cpu import host
from pypto_moe.interfaces.cpu.emulator import requirements
from pypto_moe.interfaces.runtime.launch import Launch
from pypto_moe.kernels import releases
from pypto_moe.kernels.catalog import DECODE_LAYER
from pypto_moe.kernels.chips import Chip
from pypto_moe.kernels.releases import Release
from pypto_moe.kernels.sizes import ceil_div
from pypto_moe.kernels.tiling.problem import Problem
from pypto_moe.tools.verify import chip_rules, code_rules
from pypto_moe.tools.workloads import accuracy, device
from pypto_moe.tools.workloads.accuracy import Accuracy
from pypto_moe.tools.workloads.base import Arguments, Workload, retiled

Tilings = dict[Problem | None, Any]  # they replace those that the public call would choose
Result = TypeVar("Result")


@dataclass
class Verdict:
    failures: list[str] = field(default_factory=list)
    errors: dict[str, float] = field(default_factory=dict)
    workspace_bytes: int | None = None
    seconds: float = 0.0
    checks: list[str] = field(default_factory=list)  # those that ran

    def add(self, result: Accuracy, prefix: str = "") -> None:
        self.errors |= {prefix + name: error.value for name, error in result.items()}
        self.failures += [prefix + failure for failure in accuracy.failures(result)]

    @contextlib.contextmanager
    def checking(self, name: str) -> Iterator[None]:
        """An error inside is a failure, and the next check still runs."""
        started = time.perf_counter()
        self.checks.append(name)
        try:
            yield
        except Exception as error:  # a CPU tool can fail in any way on a PyPTO that has changed
            self.failures.append(str(error) if isinstance(error, RuntimeError) else repr(error))
        self.seconds += time.perf_counter() - started


def _tiled(launch: Launch, tilings: Tilings | None) -> Launch:
    """A fixed schedule that was cut down for the interpreter keeps the tiles, with places for its fewer experts."""
    own = launch.problem
    for problem, tiling in (tilings or {}).items():
        if problem == own:
            return retiled(launch, tiling)
        if launch.kernel == DECODE_LAYER and problem and own and problem._replace(experts=own.experts) == own:
            group = min(tiling.group, own.experts)
            return retiled(launch, replace(tiling, group=group, trips=ceil_div(own.experts, group)))
    return launch


def check_code(launch: Launch, chip: Chip, nz: bool = True) -> tuple[list[str], int]:
    """Compile the launch, generate its code, and apply the rules. Returns what is wrong, and the workspace."""
    compiled = host.compile_fully(launch, chip, nz)
    failures = [f"log: {line}" for line in compiled.errors]
    failures += chip_rules.violations(chip_rules.Program(chip, host.graph(launch, chip, nz), compiled.instructions))
    return failures + code_rules.violations(host.generate(launch, chip, nz), launch), compiled.workspace_bytes


def check_interpreted(launch: Launch, chip: Chip, nz: bool = True) -> list[str]:
    """Run the launch in the interpreter, again between the compiler's passes, and apply the rules to its accesses."""
    trace, compiled = host.verify(launch, chip, nz)
    failures = [f"log: {line}" for line in compiled.errors]
    failures += [f"passes: {text}" for text in compiled.checkpoint_failures]
    return failures + chip_rules.violations(chip_rules.Program(chip, trace, compiled.instructions))


def _add_code_checks(verdict: Verdict, workload: Workload, chip: Chip, nz: bool, tilings: Tilings | None) -> None:
    with verdict.checking("generated code"):
        for launch in workload.launches(chip):
            failures, workspace = check_code(_tiled(launch, tilings), chip, nz)
            verdict.failures += failures
            verdict.workspace_bytes = max(verdict.workspace_bytes or 0, workspace)
    if not requirements.missing():
        with verdict.checking("emulator"):
            arguments = workload.arguments()
            result = workload.call_through(
                arguments, lambda launch: host.emulate(_tiled(launch, tilings), nz, chip), chip
            )
            verdict.add(workload.check(arguments, result), "emulated ")


def with_exact_sums(arguments: Arguments) -> Arguments:
    """Puts the operands of a 16-bit up projection on a grid, on which fp32 adds their products exactly up to 64.

    The passes reorder these sums. An activation that then rounded the other way would move its whole row of the result,
    by more than PyPTO's verifier allows.
    """
    weights = [name for name in ("w13", "shared_w13") if (w := arguments.get(name)) is not None and w.itemsize == 2]
    if not weights:
        return arguments
    grids = {"hidden_states": 2.0**-6} | dict.fromkeys(weights, 2.0**-12)
    return arguments | {name: (arguments[name] / step).round() * step for name, step in grids.items()}


def on_host(workload: Workload, chip: Chip, nz: bool = True, tilings: Tilings | None = None) -> Verdict:
    """The variant that is served is compiled and emulated. The interpreter may get a smaller one."""
    verdict = Verdict()
    _add_code_checks(verdict, workload, chip, nz, tilings)

    def interpret(launch: Launch) -> None:
        verdict.failures += check_interpreted(_tiled(launch, tilings), chip, nz)

    with verdict.checking("interpreter"):
        small = workload.for_interpreting()
        arguments = with_exact_sums(small.arguments())
        verdict.add(small.check_interpreted(arguments, small.call_through(arguments, interpret, chip), chip))
    verdict.failures = list(dict.fromkeys(verdict.failures))
    return verdict


def before_device(workload: Workload, chip: Chip, nz: bool = True) -> Verdict:
    """The checks of generated code, unless they are untried on this PyPTO."""
    verdict = Verdict()
    if releases.installed() is not Release.UNTRIED:
        for is_eager in (False, True):
            _add_code_checks(verdict, replace(workload, is_eager=is_eager), chip, nz, None)
    verdict.checks = list(dict.fromkeys(verdict.checks))
    return verdict


def on_device(workload: Workload, target: torch.device, nz: bool = True, verdict: Verdict | None = None) -> Verdict:
    """`verdict` holds what has been checked so far. A failure there may be the CPU tools' own, so this still runs."""
    verdict = verdict or Verdict()
    with verdict.checking("device"):
        verdict.add(device.check_eager(workload, target, nz), "eager ")
        verdict.add(device.check_replay(workload, target, nz), "replay ")
    return verdict


def in_own_process(function: Callable[..., Result], *arguments: Any) -> Result:
    """On an NPU, a failed compile can end its process or leave PyPTO broken. An ended process raises RuntimeError."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()
