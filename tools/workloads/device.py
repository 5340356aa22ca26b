"""Running, capturing and timing workloads on an NPU."""

import os
import statistics
from collections.abc import Callable
from typing import Any

import torch

from pypto_moe.interfaces.runtime import npu
from pypto_moe.interfaces.runtime.npu import schedules
from pypto_moe.tools.workloads import stock
from pypto_moe.tools.workloads.accuracy import FFN_TOLERANCE, STOCK_FFN_TOLERANCE, Accuracy, Error
from pypto_moe.tools.workloads.base import Arguments, Workload

WARMUP_REPLAYS = 10
SAMPLES = 21
CALLS_PER_GRAPH = 10  # spreads the cost of starting a replay


def find(index: int | None = None) -> torch.device | None:
    """The NPU to use, made current, or None if there is none."""
    if not npu.available():
        if index is not None:
            raise ValueError(f"--device {index} names an NPU, and there is none. `pypto-moe doctor` says why.")
        return None
    index = int(os.environ.get("TILE_FWK_DEVICE_ID", 0)) if index is None else index
    npu.backend().npu.set_device(index)
    return torch.device("npu", index)


def capture(call: Callable[[], Any]) -> tuple[Any, Any]:
    """An NPUGraph of `call`, and the tensors that each replay writes."""
    runtime = npu.backend().npu
    with schedules.keeping():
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


def stock_us(workload: Workload, arguments: Arguments) -> float:
    kept_in_fp32 = ("w13_scale", "e_score_bias", "e_score_correction_bias")  # casts that need not be timed
    prepared = arguments | {name: arguments[name].float() for name in kept_in_fp32 if arguments.get(name) is not None}
    if workload.op == "fused_experts":  # its sequence slices the weights, and their conversion is no part of its time
        prepared |= {name: npu.as_nd(arguments[name]) for name in workload.nz_weights}
    return replay_us(lambda: stock.SERVED[workload.op](**prepared))


def against_golden(workload: Workload, on_host: Arguments, on_device: Arguments, actual: Any) -> Accuracy:
    """Compare with both the plain torch reference and `torch_npu`, where that has the op."""
    if not workload.has_golden:
        return workload.check(on_host, actual)
    golden = workload.compare(on_host, actual, stock.GOLDEN[workload.op](**on_device))
    return workload.check(on_host, actual) | {
        f"{name} (torch_npu)": Error(value, STOCK_FFN_TOLERANCE if tolerance == FFN_TOLERANCE else tolerance)
        for name, (value, tolerance) in golden.items()
    }


def check_eager(workload: Workload, device: torch.device, nz: bool = True) -> Accuracy:
    on_host = workload.arguments()
    on_device = workload.to_device(on_host, device, nz)
    return against_golden(workload, on_host, on_device, workload.call(on_device))


def check_replay(workload: Workload, device: torch.device, nz: bool = True) -> Accuracy:
    """Capture with one set of inputs, overwrite them in place, and replay."""
    first, second = workload.arguments(seed=0), workload.arguments(seed=1)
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
