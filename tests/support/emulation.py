"""Launches of the kernels in `miscompiled_kernels`, and ways to damage their generated code."""

import re
from dataclasses import replace

import torch

from pypto_moe.interfaces.runtime.launch import Launch


def launch_of(kernel, *tensors, config=(), **fields):
    fields = {"outputs": (len(tensors) - 1,), **fields}
    return Launch(f"support.miscompiled_kernels:{kernel}", tensors, config=config, **fields)


def adds_one(x=None, out=None, column=0):
    """Handles 8 rows of 64."""
    x = torch.randn(8, 64) if x is None else x
    return launch_of("adds_one", x, torch.zeros(8, 64) if out is None else out, config=(8, column))


def damaged(program, pattern, replacement):
    """The program with each match in its leaves replaced. Lines keep their numbers."""
    leaves = {n: replace(leaf, source=re.sub(pattern, replacement, leaf.source)) for n, leaf in program.leaves.items()}
    assert leaves != program.leaves, f"no leaf has {pattern}"
    return replace(program, leaves=leaves)
