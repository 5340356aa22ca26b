"""Per-token quantisation."""

import pypto

from pypto_moe.kernels.blocks.rows import unshared

# Keeps the scale of an all-zero or denormal row a normal number, so that dividing by it is safe.
SMALLEST_PEAK = 1e-30
FP8_LARGEST = 448.0


def row_scale(x: pypto.Tensor, largest: float) -> pypto.Tensor:
    """The [rows, 1] scale that maps each fp32 row's peak to `largest`."""
    peak = pypto.amax(pypto.abs(x), -1, True)
    return pypto.div(pypto.maximum(peak, SMALLEST_PEAK), largest)


def fp16_to_int8(whole_numbers: pypto.Tensor) -> pypto.Tensor:
    return pypto.cast(whole_numbers, pypto.DT_INT8, pypto.CastMode.CAST_TRUNC, pypto.SaturationMode.ON)


def to_int8(x: pypto.Tensor) -> pypto.Tensor:
    """Round fp32 half to even. The chip reaches int8 only by way of int32 and fp16."""
    rounded = pypto.cast(x, pypto.DT_INT32, pypto.CastMode.CAST_RINT)
    return fp16_to_int8(pypto.cast(rounded, pypto.DT_FP16, pypto.CastMode.CAST_ROUND))


def quantize(x: pypto.Tensor) -> tuple[pypto.Tensor, pypto.Tensor]:
    """fp32 rows as int8 rows and their scales."""
    scale = row_scale(x, 127.0)
    return to_int8(pypto.div(unshared(x), scale)), scale


def quantize_fp8(x: pypto.Tensor) -> tuple[pypto.Tensor, pypto.Tensor]:
    """fp32 rows as e4m3 rows and their scales. Only a 950 has that type."""
    # Half of the range rounds to the same digits, and PyPTO's interpreter saturates at 240.
    scale = row_scale(x, FP8_LARGEST / 2)
    return pypto.cast(pypto.div(unshared(x), scale), pypto.DT_FP8E4M3, pypto.CastMode.CAST_RINT), scale


def quantize_like_fp8(x: pypto.Tensor, dtype: pypto.DataType) -> tuple[pypto.Tensor, pypto.Tensor]:
    """fp32 rows as e4m3 values held in a 16-bit type, and their scales."""
    scale = row_scale(x, FP8_LARGEST)
    scaled = pypto.div(unshared(x), scale)
    # Adding a large number and taking it away again drops the low bits: all but four, or those below 2 ** -9.
    large = pypto.mul(scaled, 2.0**20 + 1)
    normal = pypto.sub(large, pypto.sub(large, scaled))
    subnormal = pypto.sub(pypto.add(scaled, 1.5 * 2**14), 1.5 * 2**14)
    return pypto.cast(pypto.where(pypto.ge(pypto.abs(scaled), 2.0**-6), normal, subnormal), dtype), scale
