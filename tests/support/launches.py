"""Launches of the kernels that only tests have."""

from pypto_moe.interfaces.runtime.launch import Launch
from pypto_moe.kernels.catalog import INPUT, OUTPUT, Kernel


def launch_of(kernel, tensors, roles=None, **options):
    """`tensors` are in the kernel's order. Unless `roles` says otherwise, `out` is its one output."""
    described = dict.fromkeys(tensors, INPUT) | ({"out": OUTPUT} if "out" in tensors else {}) | (roles or {})
    return Launch(Kernel(kernel, described), tensors, options)
