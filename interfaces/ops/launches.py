"""Launches that several ops make."""

from typing import Any

from pypto_moe.interfaces import tilings
from pypto_moe.interfaces.runtime import dispatch
from pypto_moe.interfaces.runtime.launch import Launch
from pypto_moe.kernels.catalog import Kernel
from pypto_moe.kernels.tiling.problem import Problem


def rowwise(kernel: Kernel, problem: Problem, tensors: dict[str, Any], **options: Any) -> None:
    """Launch a kernel that treats each token on its own."""
    first = tensors[kernel.per_token[0]]
    tensors["steering"] = dispatch.steering(first.device)
    dispatch.run(Launch(kernel, tensors, options, tilings.choose(dispatch.target_chip(first), problem).tiling, problem))
