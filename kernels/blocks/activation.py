"""Activation functions on fp32 blocks."""

import pypto

from pypto_moe.kernels.blocks.rows import Rows
from pypto_moe.kernels.specs import Activation

# erfc(z) = t * polynomial(t) * exp(-z * z) with t = 1 / (1 + ERFC_P * z), to within 1.5e-7
# (Abramowitz and Stegun, 7.1.26). Highest power first.
ERFC_P = 0.3275911
ERFC_POLYNOMIAL = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def one_over_sigmoid(x: pypto.Tensor, slope: float = 1.0) -> pypto.Tensor:
    """1 / sigmoid(slope * x). `pypto.sigmoid` loses the valid shape of a padded block, so kernels divide by this."""
    return pypto.add(pypto.exp(pypto.mul(x, -slope)), 1.0)


def swiglu(rows: Rows, x: pypto.Tensor, activation: Activation) -> pypto.Tensor:
    """gate * sigmoid(alpha * gate) * (up + beta), where x has the gate's columns and then the others."""
    width = x.shape[1] // 2
    gate, up = rows.columns(x, 0, width), rows.columns(x, width, width)
    if (limit := activation.swiglu_limit) is not None:
        gate, up = pypto.minimum(gate, limit), pypto.maximum(pypto.minimum(up, limit), -limit)
    if activation.swiglu_beta:
        up = pypto.add(up, activation.swiglu_beta)
    return pypto.mul(pypto.div(gate, one_over_sigmoid(gate, activation.swiglu_alpha)), up)


def gelu(rows: Rows, x: pypto.Tensor, activation: Activation) -> pypto.Tensor:
    """max(x, 0) - |x| * erfc(|x| / sqrt(2)) / 2. PyPTO has neither erf nor tanh."""
    size = pypto.abs(x)
    t = pypto.div(rows.full(x.shape[1], 1.0), pypto.add(pypto.mul(size, ERFC_P * 0.5**0.5), 1.0))
    series = pypto.mul(t, ERFC_POLYNOMIAL[0] / 2)
    for coefficient in ERFC_POLYNOMIAL[1:]:
        series = pypto.mul(pypto.add(series, coefficient / 2), t)
    tail = pypto.mul(series, pypto.exp(pypto.mul(pypto.mul(x, x), -0.5)))
    return pypto.sub(pypto.maximum(x, 0.0), pypto.mul(size, tail))


ACTIVATIONS = {"swiglu": swiglu, "gelu": gelu}
