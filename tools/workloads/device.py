"""Running, capturing and checking workloads on an NPU."""

import os
from collections.abc import Callable
from typing import Any

import torch

from pypto_moe.interfaces.runtime import environment, npu
from pypto_moe.interfaces.runtime.log import warn_once
from pypto_moe.interfaces.runtime.npu import schedules
from pypto_moe.tools.workloads import stock
from pypto_moe.tools.workloads.accuracy import FFN_TOLERANCE, STOCK_FFN_TOLERANCE, Accuracy, Error
from pypto_moe.tools.workloads.base import Arguments, Workload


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


def against_golden(workload: Workload, on_host: Arguments, on_device: Arguments, actual: Any) -> Accuracy:
    """Compare with the plain torch reference, and with `torch_npu` if the sizes say that it takes the call.

    If it then fails, so does this.
    """
    errors = workload.check(on_host, actual)
    if cause := workload.why_no_golden:
        warn_once(f"{workload.op} is compared with the reference alone: {cause}")
        return errors
    golden = stock.golden(workload.op, on_device)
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
