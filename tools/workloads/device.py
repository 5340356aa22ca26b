"""Running, capturing and timing workloads on an NPU."""

import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from pypto_moe.interfaces.ops import launches
from pypto_moe.interfaces.runtime import environment, npu
from pypto_moe.interfaces.runtime.launch import Launch
from pypto_moe.interfaces.runtime.log import warn_once
from pypto_moe.interfaces.runtime.npu import schedules
from pypto_moe.kernels.catalog import EMPTY
from pypto_moe.tools.workloads import stock
from pypto_moe.tools.workloads.accuracy import FFN_TOLERANCE, STOCK_FFN_TOLERANCE, Accuracy, Error
from pypto_moe.tools.workloads.base import Arguments, Workload

WARMUP_REPLAYS = 10
SAMPLES = 21
CALLS_PER_GRAPH = 10  # spreads the cost of starting a replay


def find(index: int | None = None) -> torch.device | None:
    """The NPU to use, made current. None only on a machine that is not set up for one."""
    if not npu.is_expected():
        if index is not None:
            raise ValueError(f"--device {index} names an NPU, and there is none. `pypto-moe doctor` says why.")
        return None
    if cause := npu.why_unreachable():
        raise RuntimeError(
            f"torch_npu is installed or {npu.DEVICE_VARIABLE} is set, but the NPU cannot be reached: {cause}. "
            "`pypto-moe doctor` says how to mend that, and --soc 910 or --soc 950 asks for the CPU tools instead."
        )
    index = chosen_index(index)
    npu.backend().npu.set_device(index)
    return torch.device("npu", index)


def chosen_index(index: int | None) -> int:
    if index is not None:
        return index
    if not (text := os.environ.get(npu.DEVICE_VARIABLE) or "0").strip().isdecimal():
        raise ValueError(f"{npu.DEVICE_VARIABLE} must be the index of an NPU, got {text!r}")
    return int(text)


def require_graphs() -> None:
    if cause := environment.why_no_graphs():
        raise RuntimeError(cause)


def capture(call: Callable[[], Any]) -> tuple[Any, Any]:
    """An NPUGraph of `call`, and the tensors that each replay writes."""
    require_graphs()
    runtime = npu.backend().npu
    with schedules.as_captured():
        call()  # compiles
    runtime.synchronize()
    graph = runtime.NPUGraph()
    with runtime.graph(graph):
        result = call()
    return graph, result


def replay_us(call: Callable[[], Any]) -> float:
    """Median device time of one call under graph replay."""
    graph, _ = capture(lambda: [call() for _ in range(CALLS_PER_GRAPH)])
    for _ in range(WARMUP_REPLAYS):
        graph.replay()
    return statistics.median(npu.elapsed_us(graph.replay) for _ in range(SAMPLES)) / CALLS_PER_GRAPH


def eager_us(call: Callable[[], Any]) -> float:
    """Median time of one call in a row of eager calls. The host or the device sets it, whichever is slower."""

    def sample() -> float:
        started = time.perf_counter()
        for _ in range(CALLS_PER_GRAPH):
            call()
        npu.backend().npu.synchronize()
        return (time.perf_counter() - started) * 1e6 / CALLS_PER_GRAPH

    sample()  # compiles
    return statistics.median(sample() for _ in range(SAMPLES))


def empty_launch(device: torch.device) -> Callable[[], None]:
    tensors = {name: torch.zeros(1, 8, device=device) for name in EMPTY.tensors}
    return lambda: launches.run(Launch(EMPTY, tensors, {}))


def against_golden(workload: Workload, on_host: Arguments, on_device: Arguments, actual: Any) -> Accuracy:
    """Compare with the plain torch reference, and with `torch_npu` where that takes the call."""
    errors = workload.check(on_host, actual)
    if not workload.has_golden:
        return errors
    try:
        golden = stock.golden(workload.op, on_device)
    except RuntimeError as error:  # the stock ops take fewer shapes than ours
        warn_once(f"{workload.op} is compared with the reference alone, since torch_npu failed: {error}")
        return errors
    return errors | {
        f"{name} (torch_npu)": Error(value, STOCK_FFN_TOLERANCE if tolerance == FFN_TOLERANCE else tolerance)
        for name, (value, tolerance) in workload.compare(on_host, actual, golden).items()
    }


def check_eager(workload: Workload, device: torch.device, nz: bool = True, seed: int = 0) -> Accuracy:
    on_host = workload.arguments(seed)
    on_device = workload.to_device(on_host, device, nz)
    return against_golden(workload, on_host, on_device, workload.call(on_device))


def check_replay(workload: Workload, device: torch.device, nz: bool = True, seed: int = 0) -> Accuracy:
    """Capture with one set of inputs, overwrite them in place, and replay."""
    first, second = workload.arguments(seed), workload.arguments(seed + 1)
    on_device = workload.to_device(first, device, nz)
    graph, result = capture(lambda: workload.call(on_device))
    changed = {
        name: second[name]
        for name, value in first.items()
        if torch.is_tensor(value) and name not in workload.nz_weights
    }
    for name, value in changed.items():
        on_device[name].copy_(value)
    graph.replay()
    npu.backend().npu.synchronize()
    return against_golden(workload, first | changed, on_device, result)
