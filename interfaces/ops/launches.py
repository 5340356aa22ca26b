"""How the ops launch their kernels."""

from typing import Any

from pypto_moe.interfaces.runtime import dispatch, tilings
from pypto_moe.interfaces.runtime.launch import Launch
from pypto_moe.kernels.catalog import Kernel
from pypto_moe.kernels.tiling.problem import Problem


def _run_on_cpu(launch: Launch) -> None:
    from pypto_moe.interfaces.cpu import host  # an NPU needs none of it

    host.run(launch)


def run(launch: Launch) -> None:
    dispatch.run(launch, _run_on_cpu)


def rowwise(kernel: Kernel, problem: Problem, tensors: dict[str, Any], **options: Any) -> None:
    """Launch a kernel that treats each token on its own."""
    first = tensors[kernel.per_token[0]]
    tensors["any_int32"], options["keeps_schedule"] = dispatch.any_int32(first.device), False
    run(Launch(kernel, tensors, options, tilings.choose(dispatch.target_chip(first), problem)))
