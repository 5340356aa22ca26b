"""What the kernels of routed experts share."""

import functools

import pypto

from pypto_moe.kernels.blocks.rows import Index, clamp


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


def result_dtype(out: pypto.Tensor) -> pypto.DataType:
    """What an expert's result is rounded to. It can be too large for fp16 until it is weighted."""
    return pypto.DT_BF16 if out.dtype == pypto.DT_BF16 else pypto.DT_FP32
