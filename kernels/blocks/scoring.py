"""Scoring functions: from fp32 logits to each expert's score."""

import pypto

from pypto_moe.kernels.blocks.activation import times_sigmoid
from pypto_moe.kernels.blocks.rows import Rows, unshared


def sigmoid(rows: Rows, logits: pypto.Tensor) -> pypto.Tensor:
    return times_sigmoid(rows.full(logits.shape[1], 1.0), logits)


def softmax(rows: Rows, logits: pypto.Tensor) -> pypto.Tensor:
    powers = pypto.exp(pypto.sub(unshared(logits), pypto.amax(logits, -1, True)))
    return pypto.div(unshared(powers), pypto.sum(powers, -1, True))


SCORING_FUNCTIONS = {"sigmoid": sigmoid, "softmax": softmax}
