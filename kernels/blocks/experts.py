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


def renamed(rows: pypto.Tensor) -> pypto.Tensor:
    """The same memory under a new name, for the sums to gather from once the experts have written it.

    PyPTO 9.2 has room to note only one reader of a tensor that two loops write, and would run the sums one by one.
    """
    return pypto.reshape(rows, [rows.shape[0], rows.shape[1]], inplace=True)


def add_in_order(terms: list[pypto.Tensor]) -> pypto.Tensor:
    return functools.reduce(pypto.add, terms)


def result_dtype(out: pypto.DataType) -> pypto.DataType:
    """The type of an expert's result, for an output of this type. It can overflow fp16 until it is weighted."""
    return pypto.DT_BF16 if out == pypto.DT_BF16 else pypto.DT_FP32
