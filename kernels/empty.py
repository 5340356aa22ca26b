"""The least that a launch can do. Its time on a chip is what PyPTO's launch itself costs."""

import pypto

from pypto_moe.kernels.jit import fixed, jit_options


@pypto.frontend.jit(**jit_options(blocks_in_flight=16))
def empty(x: fixed(), out: fixed()):
    pypto.experimental.set_operation_options(combine_axis=False)
    for _ in pypto.loop(1):
        pypto.set_vec_tile_shapes(*x.shape)
        pypto.assemble(pypto.add(x, 1.0), [0, 0], out)
