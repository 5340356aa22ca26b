"""Weights that the cube cannot read as they are stored. The cost model knows no bitwise op, so this is arithmetic."""

import math

import pypto

from pypto_moe.kernels.blocks.quant import fp16_to_int8
from pypto_moe.kernels.sizes import tile_columns

INT4_EXCESS = 12
FP8_NAN_FIELDS = 15 + 7 / 8  # an e4m3 byte whose exponent and mantissa are all ones


def _widen(packed: pypto.Tensor) -> pypto.Tensor:
    return pypto.cast(pypto.cast(packed, pypto.DT_FP16), pypto.DT_FP32)


def _bytes_as_fp32(packed: pypto.Tensor, tile_elements: int) -> pypto.Tensor:
    columns = tile_columns(packed.shape[1], 1024)
    pypto.set_vec_tile_shapes(tile_elements // columns, columns)
    return _widen(packed)


def floor(x: pypto.Tensor) -> pypto.Tensor:
    return pypto.cast(pypto.cast(x, pypto.DT_INT32, pypto.CastMode.CAST_FLOOR), pypto.DT_FP32)


def _scaled_exactly(digits: pypto.Tensor, shift: pypto.Tensor, dtype: pypto.DataType) -> pypto.Tensor:
    """digits * 2 ** shift, for a value that `dtype` holds: the cast rounds the error of `exp` away."""
    return pypto.cast(pypto.mul(digits, pypto.exp(pypto.mul(shift, math.log(2)))), dtype)


def widen_int8(weight: pypto.Tensor, dtype: pypto.DataType) -> pypto.Tensor:
    return pypto.cast(_bytes_as_fp32(weight, 16 * 1024), dtype)


def decode_fp8(weight: pypto.Tensor, dtype: pypto.DataType) -> pypto.Tensor:
    """e4m3 bytes, given as int8, in a 16-bit type."""
    scaled = pypto.mul(_bytes_as_fp32(weight, 8 * 1024), 1 / 128)
    negative = floor(scaled)  # -1 or 0
    fields = pypto.mul(pypto.sub(scaled, negative), 16.0)  # the exponent, with the mantissa as its fraction
    exponent = pypto.maximum(floor(fields), 1.0)
    from_nan = pypto.sub(fields, FP8_NAN_FIELDS)
    one = pypto.div(from_nan, from_nan)  # or 0 / 0, which is NaN
    digits = pypto.add(pypto.sub(fields, exponent), one)
    return _scaled_exactly(pypto.mul(digits, pypto.add(pypto.mul(negative, 2.0**-6), 2.0**-7)), exponent, dtype)


def unpack_int4(weight: pypto.Tensor, columns: int) -> pypto.Tensor:
    """[k, n / 2] bytes of two signed nibbles, the low one first, as int8 [k, n] with `INT4_EXCESS` added to each.

    Each pair is built as the fp16 number that has those two bytes, so they land side by side with no shuffle.
    PyPTO reinterprets only float types, and the excess keeps that number a normal one.
    Tiles are `columns` nibbles wide: as wide as the matmul's, so that each of its tasks waits for few.
    """
    rows = 16 * 1024 // columns
    pypto.set_vec_tile_shapes(rows, columns // 2)
    signed = _widen(weight)
    high = floor(pypto.mul(signed, 1 / 16))
    low_bits = pypto.sub(signed, pypto.mul(high, 16.0))
    low = pypto.sub(low_bits, pypto.mul(floor(pypto.mul(low_bits, 1 / 8)), 16.0))
    bits = pypto.add(pypto.add(pypto.mul(high, 256.0), low), INT4_EXCESS * 257.0)
    shift = pypto.sub(floor(pypto.mul(bits, 1 / 1024)), 1.0)
    digits = pypto.mul(pypto.sub(bits, pypto.mul(shift, 1024.0)), 2.0**-24)
    pairs = pypto.view(_scaled_exactly(digits, shift, pypto.DT_FP16), dtype=pypto.DT_INT8)
    # A copy. If the view itself went to memory, PyPTO would store its tiles as fp16, and misplace all but the first.
    pypto.set_vec_tile_shapes(rows, columns)
    return fp16_to_int8(pypto.cast(pairs, pypto.DT_FP16))


def high_nibbles(weight: pypto.Tensor, columns: int) -> pypto.Tensor:
    """The upper half of each byte, signed, as int8. Tiles are `columns` wide, for the same reason as above."""
    pypto.set_vec_tile_shapes(16 * 1024 // columns, columns)
    high = pypto.cast(pypto.mul(_widen(weight), 1 / 16), pypto.DT_INT32, pypto.CastMode.CAST_FLOOR)
    return fp16_to_int8(pypto.cast(high, pypto.DT_FP16, pypto.CastMode.CAST_ROUND))
