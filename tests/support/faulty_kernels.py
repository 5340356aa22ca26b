"""Kernels that each do one thing wrong. All take an input and an output."""

import os
import signal

import pypto

from pypto_moe.kernels.jit import fixed, jit_options, per_token, weight

FP32, INT8 = pypto.DT_FP32, pypto.DT_INT8


def _unaligned(x):
    pypto.set_vec_tile_shapes(8, 8)
    return pypto.cast(pypto.cast(x, pypto.DT_FP16), FP32)


def _tall_reduction(x):
    pypto.set_vec_tile_shapes(256, 64)
    return pypto.sub(x, pypto.amax(x, -1, True))


def _wide_topk(x):
    pypto.set_vec_tile_shapes(1, 5632)
    return pypto.topk(x, 8, -1, True)[0]


def _overflow(x):
    pypto.set_vec_tile_shapes(*x.shape)
    return pypto.exp(x)


def _product(x, dtype):
    pypto.set_cube_tile_shapes([32, 32], [32, 32], [32, 32])
    return pypto.matmul(x, x, dtype, b_trans=True)


def _square(x, dtype):
    return pypto.cast(_product(x, dtype), FP32)


def _through(x, *dtypes):
    return _through(pypto.cast(x, dtypes[0]), *dtypes[1:]) if dtypes else x


BODIES = {
    "nothing": lambda x: pypto.add(x, 1.0),
    "raises": lambda x: pypto.add(x, pypto.full([3, 5], 1.0, FP32)),
    "segfaults": lambda x: os.kill(os.getpid(), signal.SIGSEGV),
    "exits": lambda x: os._exit(1),
    "hangs": lambda x: signal.pause(),
    "overflows": _overflow,
    "cast_path": lambda x: _through(x, INT8, FP32),
    "saturation": lambda x: _through(x, pypto.DT_FP16, INT8, pypto.DT_FP16, FP32),
    "vector_dtype": lambda x: pypto.cast(pypto.exp(pypto.cast(x, pypto.DT_FP16)), FP32),
    "finite_scalar": lambda x: pypto.add(x, float("-inf")),
    "matmul_dtype": lambda x: _square(x, pypto.DT_BF16),
    "square": lambda x: _square(x, FP32),
    "nz_operand": lambda x: _through(x, pypto.DT_FP16, FP32),
    "topk_limits": _wide_topk,
    "reduction_limits": _tall_reduction,
    "tile_alignment": _unaligned,
    "own_cumsum_input": lambda x: pypto.mul(pypto.cumsum(x, 0), x),
    "whole_cumsum": lambda x: pypto.cumsum(pypto.sum(x, -1, True), 0),
    "stored_offset": lambda x: pypto.view(_product(x, FP32), [8, 32], [0, 0]),
    "in_range": lambda x: pypto.add(pypto.view(x, [8, 64], [0, 8], valid_shape=[8, 64]), 1.0),
}


@pypto.frontend.jit(**jit_options(blocks_in_flight=4))
def faulty(x: weight(), out: fixed(), fault: str):
    for _ in pypto.loop(1):
        pypto.set_vec_tile_shapes(8, 64)
        pypto.assemble(BODIES[fault](x), [0, 0], out)


@pypto.frontend.jit(**jit_options(blocks_in_flight=4))
def reads_unwritten_scratch(x: fixed(), out: fixed()):
    pypto.set_vec_tile_shapes(8, 64)
    scratch = pypto.tensor([16, 64], FP32, "scratch")
    for _ in pypto.loop(1):
        pypto.assemble(pypto.add(pypto.view(x, [8, 64], [0, 0]), 1.0), [0, 0], scratch)
    for half in pypto.loop(2):
        pypto.assemble(pypto.add(pypto.view(scratch, [8, 64], [half * 8, 0]), 1.0), [half * 8, 0], out)


@pypto.frontend.jit(**jit_options(blocks_in_flight=4))
def stores_a_padded_view(x: fixed(), out: per_token(), other: per_token()):
    for _ in pypto.loop(1):
        pypto.set_vec_tile_shapes(8, 64)
        padded = pypto.view(x, [8, 64], [0, 0], valid_shape=[out.shape[0], 64])
        pypto.assemble(padded, [0, 0], out)
        pypto.assemble(pypto.add(padded, 1.0), [0, 0], other)


@pypto.frontend.jit(**jit_options(blocks_in_flight=4))
def takes_the_least_of_three(x: per_token(), out: per_token()):
    for _ in pypto.loop(1):
        pypto.set_vec_tile_shapes(4, 64)
        rows = pypto.min(pypto.min(x.shape[0], out.shape[0]), 8)
        pypto.assemble(pypto.add(pypto.view(x, [8, 64], [0, 0], valid_shape=[rows, 64]), 1.0), [0, 0], out)
