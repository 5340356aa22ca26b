"""Per-token quantisation."""

import pypto

# Keeps the scale of an all-zero or denormal row a normal number, so that dividing by it is safe.
SMALLEST_PEAK = 1e-30


def row_scale(x: pypto.Tensor, largest: float) -> pypto.Tensor:
    """The [rows, 1] scale that maps each fp32 row's peak to `largest`."""
    peak = pypto.amax(pypto.abs(x), -1, True)
    return pypto.div(pypto.maximum(peak, SMALLEST_PEAK), largest)


def to_int8(x: pypto.Tensor) -> pypto.Tensor:
    """Round fp32 half to even. The chip reaches int8 only by way of int32 and fp16."""
    rounded = pypto.cast(x, pypto.DT_INT32, pypto.CastMode.CAST_RINT)
    half = pypto.cast(rounded, pypto.DT_FP16, pypto.CastMode.CAST_ROUND)
    return pypto.cast(half, pypto.DT_INT8, pypto.CastMode.CAST_TRUNC, pypto.SaturationMode.ON)


def quantize(x: pypto.Tensor) -> tuple[pypto.Tensor, pypto.Tensor]:
    """fp32 rows as int8 rows and their scales."""
    scale = row_scale(x, 127.0)
    return to_int8(pypto.div(x, scale)), scale


def dequantize(product: pypto.Tensor, token_scale: pypto.Tensor, channel_scale: pypto.Tensor) -> pypto.Tensor:
    return pypto.mul(pypto.mul(product, token_scale), channel_scale)
