"""What the decode path and the sorted path of `fused_experts` share."""

import functools

import pypto

from pypto_moe.kernels.blocks.ffn import Stack
from pypto_moe.kernels.blocks.rows import Index, clamp
from pypto_moe.kernels.config import Experts


def stacks(
    w13: pypto.Tensor,
    w13_scale: pypto.Tensor,
    w13_smooth: pypto.Tensor,
    w2: pypto.Tensor,
    w2_scale: pypto.Tensor,
    w2_smooth: pypto.Tensor,
    experts: Experts,
) -> tuple[Stack, Stack]:
    """The two layers, without the tensors that only hold a place."""
    scaled = experts.weights != "half"
    return (
        Stack.of(w13, w13_scale if scaled else None, w13_smooth if experts.smooth_up else None),
        Stack.of(w2, w2_scale if scaled else None, w2_smooth if experts.smooth_down else None),
    )


def await_input(value: pypto.SymbolicScalar, target: pypto.Tensor, row: Index) -> None:
    """Zero a row of `target`, at an offset that depends on an input's `value` though it is always `row`.

    In a kernel's first loop, this makes the control CPU wait for earlier kernels. Under graph capture it
    could otherwise read a loop bound or a condition before that has been computed.
    """
    width = target.shape[1]
    pypto.set_vec_tile_shapes(1, 16 * 1024)
    pypto.assemble(pypto.full([1, width], 0.0, target.dtype), [clamp(value, row, row), 0], target)


def add_in_order(terms: list[pypto.Tensor]) -> pypto.Tensor:
    return functools.reduce(pypto.add, terms)
