"""Running generated code, launches of the kernels in `miscompiled_kernels`, and ways to damage their code."""

import ast
import re
from dataclasses import replace
from pathlib import Path

import torch

from pypto_moe.interfaces.cpu import host
from pypto_moe.interfaces.runtime import dispatch
from pypto_moe.kernels.chips import ASCEND_910
from pypto_moe.tools.verify import code_rules
from support import launches
from support.cases import assert_accurate

SOURCE = ast.parse(Path(__file__).with_name("miscompiled_kernels.py").read_text())  # importing it would load PyPTO
NAMES = {node.name: [a.arg for a in node.args.args] for node in SOURCE.body if isinstance(node, ast.FunctionDef)}


def as_generated_code(nz=True, chip=ASCEND_910):
    """Each launch must obey the rules, and then runs in the emulator, which raises on any finding."""

    def run(launch):
        assert not (violations := code_rules.violations(host.generate(launch, chip, nz), launch)), violations
        host.emulate(launch, nz, chip)

    return dispatch.intercept(run, chip)


def assert_sound(workload, nz=True, valid=None, chip=ASCEND_910, **changes):
    """`valid` are the changes that the reference gets in place of `changes`."""
    arguments = workload.arguments()
    with as_generated_code(nz, chip):
        result = workload.call(arguments | changes)
    assert_accurate(workload.check(arguments | (valid or changes), result))


def launch_of(kernel, *tensors, roles=None, **options):
    named = dict(zip(NAMES[kernel], tensors, strict=False))
    return launches.launch_of(f"support.miscompiled_kernels:{kernel}", named, roles, **options)


def adds_one(x=None, out=None, column=0):
    """Handles 8 rows of 64."""
    x = torch.randn(8, 64) if x is None else x
    return launch_of("adds_one", x, torch.zeros(8, 64) if out is None else out, rows=8, column=column)


def damaged(program, pattern, replacement):
    """The program with each match in its leaves replaced. Lines keep their numbers."""
    leaves = {n: replace(leaf, source=re.sub(pattern, replacement, leaf.source)) for n, leaf in program.leaves.items()}
    assert leaves != program.leaves, f"no leaf has {pattern}"
    return replace(program, leaves=leaves)
