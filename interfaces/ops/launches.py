"""How the ops launch their kernels."""

from typing import Any

from pypto_moe.interfaces.runtime import dispatch, targets, tilings
from pypto_moe.interfaces.runtime.launch import Launch, dummy_value
from pypto_moe.interfaces.runtime.npu import schedules
from pypto_moe.kernels.catalog import Kernel
from pypto_moe.kernels.tiling.problem import BUCKETS, EAGER_BUCKETS, Operands, Problem, bucket


def run_on_cpu(launch: Launch) -> None:
    from pypto_moe.interfaces.cpu import host  # an NPU needs none of it

    host.run(launch, targets.target_chip(launch.first))


def can_run(launch: Launch) -> bool:
    """False if the launch is for the interpreter, and would not fit its memory."""
    if not dispatch.sees_values(launch.first):
        return True
    from pypto_moe.interfaces.cpu import host

    return host.takes_whole(launch)


def rowwise(kernel: Kernel, sizes: tuple[int, int, int, Operands], tensors: dict[str, Any], **options: Any) -> Launch:
    """The launch of a kernel that treats each token on its own. `sizes` are the last four fields of its `Problem`."""
    first = tensors[kernel.first]
    options["keeps_schedule"] = is_captured = schedules.is_captured(first)
    tensors["dummy_value"] = dummy_value(first.device)
    problem = Problem(kernel.name, bucket(first.shape[0], BUCKETS if is_captured else EAGER_BUCKETS), *sizes)
    return Launch(kernel, tensors, options, tilings.choose(targets.target_chip(first), problem))
