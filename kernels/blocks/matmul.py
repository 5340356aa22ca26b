"""Matrix products on the cube cores."""

import functools

import pypto

from pypto_moe.kernels.blocks.rows import Index, Rows, tile_rows, to_fp32
from pypto_moe.kernels.sizes import ALIGNMENT, ceil_div, round_up
from pypto_moe.kernels.tiling.classes import MatmulTiling, StripTiling

L0_TILE_BYTES = 32 * 1024  # with half of L0A or L0B for a tile, the next one loads while this one multiplies


def set_cube_tiles(tiling: MatmulTiling, dtype: pypto.DataType, k_step: int = ALIGNMENT) -> None:
    room = L0_TILE_BYTES // (max(tiling.m, tiling.n, ALIGNMENT) * pypto.bytes_of(dtype))
    steps = range(k_step, max(room, k_step) + 1, k_step)
    k0 = max(step for step in steps if tiling.k % step == 0)
    depths = [k0, tiling.x_steps * tiling.k, tiling.k] if tiling.x_steps > 1 else [k0, tiling.k]
    pypto.set_cube_tile_shapes([tiling.m, tiling.m], depths, [tiling.n, tiling.n])


def partial_products(
    rows: Rows,
    x: pypto.Tensor,
    w: pypto.Tensor,
    tiling: MatmulTiling,
    transposed: bool = False,
    narrowed: bool = False,
) -> list[pypto.Tensor]:
    """x @ w as `tiling.splits` terms, int32 for int8 operands and fp32 otherwise.

    With `narrowed`, the cube rounds its fp32 sums to the operands' type as it writes them.

    The consumer adds the terms with `total`. PyPTO's own split-K adds atomically, in an order that varies.
    """
    inner, outer = x.shape[1], w.shape[0 if transposed else 1]
    accumulator = pypto.DT_INT32 if x.dtype == pypto.DT_INT8 else x.dtype if narrowed else pypto.DT_FP32
    step = round_up(ceil_div(inner, tiling.splits), ALIGNMENT)
    set_cube_tiles(tiling, x.dtype)
    terms = []
    for first in range(0, inner, step):
        width = min(step, inner - first)
        shape, offset = ([outer, width], [0, first]) if transposed else ([width, outer], [first, 0])
        part = w if width == inner else pypto.view(w, shape, offset)
        terms.append(pypto.matmul(rows.columns(x, first, width), part, accumulator, b_trans=transposed))
    return terms


def total(terms: list[pypto.Tensor]) -> pypto.Tensor:
    """The sum of `partial_products` in fp32. Integer terms add exactly, so the tiling cannot change the result."""
    return to_fp32(functools.reduce(pypto.add, terms))


def gate_products(
    rows: Rows, x: pypto.Tensor, wide_x: pypto.Tensor, gate_weight: pypto.Tensor, tiling: MatmulTiling
) -> list[pypto.Tensor]:
    """Terms of x @ gate_weight.T. Operands of unlike types meet in fp32 (`wide_x`), so neither loses a bit."""
    if x.dtype == gate_weight.dtype:
        return partial_products(rows, x, gate_weight, tiling, transposed=True)
    tile_rows(2, x.shape[1])
    return partial_products(rows, wide_x, to_fp32(gate_weight), tiling, transposed=True)


def store_gate_strip(
    rows: Rows,
    hidden_states: pypto.Tensor,
    gate_weight: pypto.Tensor,
    strip: Index,
    tiling: StripTiling,
    logits: pypto.Tensor,
) -> None:
    """One strip of the experts' logits, into a tensor that holds only these rows."""
    experts, hidden = gate_weight.shape
    width = experts // tiling.strips
    if tiling.strips > 1 and experts % (16 * tiling.strips):
        raise ValueError("strips need a multiple of 16 experts each")
    tile_rows(tiling.cast_rows, hidden)
    x = rows.load(hidden_states)
    weight = gate_weight if width == experts else pypto.view(gate_weight, [width, hidden], [strip * width, 0])
    terms = gate_products(rows, x, to_fp32(x), weight, tiling.gate)
    tile_rows(tiling.logit_rows, width)
    pypto.assemble(total(terms), [0, strip * width], logits)
