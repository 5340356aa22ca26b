"""Activation functions on fp32 blocks."""

import pypto

from pypto_moe.kernels.blocks.rows import Rows


def _times_sigmoid(value: pypto.Tensor, x: pypto.Tensor) -> pypto.Tensor:
    # pypto.sigmoid loses the valid shape of a padded block.
    return pypto.div(value, pypto.add(pypto.exp(pypto.mul(x, -1.0)), 1.0))


def sigmoid(rows: Rows, x: pypto.Tensor) -> pypto.Tensor:
    return _times_sigmoid(rows.full(x.shape[1], 1.0), x)


def softmax(x: pypto.Tensor) -> pypto.Tensor:
    powers = pypto.exp(pypto.sub(x, pypto.amax(x, -1, True)))
    return pypto.div(powers, pypto.sum(powers, -1, True))


def swiglu(rows: Rows, x: pypto.Tensor) -> pypto.Tensor:
    """silu(first half) * second half."""
    half = x.shape[1] // 2
    gate, up = rows.columns(x, 0, half), rows.columns(x, half, half)
    return pypto.mul(_times_sigmoid(gate, gate), up)
