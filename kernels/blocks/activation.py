"""Activation functions. They compute in fp32."""

import pypto

from pypto_moe.kernels.blocks.rows import Rows, to_fp32
from pypto_moe.kernels.specs import Activation

# erfc(z) = t * polynomial(t) * exp(-z * z) with t = 1 / (1 + ERFC_P * z), to within 1.5e-7
# (Abramowitz and Stegun, 7.1.26). Highest power first.
ERFC_P = 0.3275911
ERFC_POLYNOMIAL = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def one_over_sigmoid(x: pypto.Tensor, slope: float = 1.0) -> pypto.Tensor:
    """1 / sigmoid(slope * x). `pypto.sigmoid` loses the valid shape of a padded block, so kernels divide by this."""
    return pypto.add(pypto.exp(pypto.mul(x, -slope)), 1.0)


def _halves(rows: Rows, x: pypto.Tensor) -> tuple[pypto.Tensor, pypto.Tensor]:
    """The gate's columns and the others, in fp32."""
    width = x.shape[1] // 2
    return to_fp32(rows.columns(x, 0, width)), to_fp32(rows.columns(x, width, width))


def swiglu(rows: Rows, x: pypto.Tensor, activation: Activation) -> pypto.Tensor:
    """gate * sigmoid(alpha * gate) * (up + beta)."""
    gate, up = _halves(rows, x)
    if (limit := activation.swiglu_limit) is not None:
        gate, up = pypto.minimum(gate, limit), pypto.maximum(pypto.minimum(up, limit), -limit)
    if activation.swiglu_beta:
        up = pypto.add(up, activation.swiglu_beta)
    return pypto.mul(pypto.div(gate, one_over_sigmoid(gate, activation.swiglu_alpha)), up)


def gelu(rows: Rows, x: pypto.Tensor, activation: Activation) -> pypto.Tensor:
    """max(x, 0) - |x| * erfc(|x| / sqrt(2)) / 2. PyPTO has neither erf nor tanh."""
    wide = to_fp32(x)
    size = pypto.abs(wide)
    t = pypto.div(rows.full(x.shape[1], 1.0), pypto.add(pypto.mul(size, ERFC_P * 0.5**0.5), 1.0))
    series = pypto.mul(t, ERFC_POLYNOMIAL[0] / 2)
    for coefficient in ERFC_POLYNOMIAL[1:]:
        series = pypto.mul(pypto.add(series, coefficient / 2), t)
    tail = pypto.mul(series, pypto.exp(pypto.mul(pypto.mul(wide, wide), -0.5)))
    return pypto.sub(pypto.maximum(wide, 0.0), pypto.mul(size, tail))


def _soft_clip(x: pypto.Tensor, limit: float) -> pypto.Tensor:
    """limit * tanh(x / limit). Its formula by `exp` loses digits near 0, where two terms of its series are exact."""
    divisor = one_over_sigmoid(pypto.maximum(x, -16 * limit), 2 / limit)  # the maximum keeps it finite
    far = pypto.div(pypto.mul(pypto.sub(divisor, 2.0), -limit), divisor)
    near = pypto.mul(x, pypto.add(pypto.mul(pypto.mul(x, x), -1 / (3 * limit**2)), 1.0))
    return pypto.where(pypto.ge(pypto.abs(x), limit / 16), far, near)


def situ(rows: Rows, x: pypto.Tensor, activation: Activation) -> pypto.Tensor:
    """sigmoid(gate) * gate * up, with the last two clipped softly."""
    gate, up = _halves(rows, x)
    if activation.situ_linear_beta is not None:
        up = _soft_clip(up, activation.situ_linear_beta)
    return pypto.mul(pypto.div(_soft_clip(gate, activation.situ_beta), one_over_sigmoid(gate)), up)


ACTIVATIONS = {"swiglu": swiglu, "gelu": gelu, "situ": situ}
