"""Scoring functions: from fp32 logits to each expert's score."""

import pypto

from pypto_moe.kernels.blocks.activation import one_over_sigmoid
from pypto_moe.kernels.blocks.rows import Rows, unshared


def sigmoid(rows: Rows, logits: pypto.Tensor) -> pypto.Tensor:
    return pypto.div(rows.full(logits.shape[1], 1.0), one_over_sigmoid(logits))


def softmax(rows: Rows, logits: pypto.Tensor) -> pypto.Tensor:
    powers = pypto.exp(pypto.sub(unshared(logits), pypto.amax(logits, -1, True)))
    return pypto.div(unshared(powers), pypto.sum(powers, -1, True))


def sqrtsoftplus(rows: Rows, logits: pypto.Tensor) -> pypto.Tensor:
    """The root of max(x, 0) + log(1 + e), with e = exp(-|x|).

    1 + e would lose a small e. So the logarithm is the series of 2 atanh(s), with s = e / (e + 2) at most 1 / 3.
    """
    e = pypto.exp(pypto.mul(pypto.abs(logits), -1.0))
    s = pypto.div(e, pypto.add(e, 2.0))
    square = pypto.mul(s, s)
    series = pypto.mul(square, 2 / 13)
    for power in (11, 9, 7, 5, 3):
        series = pypto.mul(pypto.add(series, 2 / power), square)
    return pypto.sqrt(pypto.add(pypto.maximum(logits, 0.0), pypto.mul(pypto.add(series, 2.0), s)))


SCORING_FUNCTIONS = {"sigmoid": sigmoid, "softmax": softmax, "sqrtsoftplus": sqrtsoftplus}
