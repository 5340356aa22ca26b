"""A block of token rows, the unit that every kernel loops over."""

from dataclasses import dataclass
from typing import TypeAlias

import pypto

from pypto_moe.kernels.sizes import round_up, tile_columns

Index: TypeAlias = int | pypto.SymbolicScalar


def tile_rows(rows: int, width: int) -> None:
    """Give each of the following vector tasks `rows` rows of a `width`-wide matrix."""
    pypto.set_vec_tile_shapes(rows, tile_columns(width))


@dataclass(frozen=True)
class Rows:
    """`size` rows from `start`, of which the first `valid` exist. The rest is padding that is never read or stored."""

    start: Index
    size: int
    valid: Index

    @classmethod
    def at(cls, start: Index, size: int, end: Index) -> "Rows":
        return cls(start, size, pypto.min(end - start, size))

    def part(self, first: int, size: int) -> "Rows":
        return self if size == self.size else Rows(self.start + first, size, clamp(self.valid - first, 0, size))

    def load(self, source: pypto.Tensor) -> pypto.Tensor:
        width = source.shape[1]
        return pypto.view(source, [self.size, width], [self.start, 0], valid_shape=[self.valid, width])

    def load_column(self, source: pypto.Tensor, column: int) -> pypto.Tensor:
        return pypto.view(source, [self.size, 1], [self.start, column], valid_shape=[self.valid, 1])

    def store(self, block: pypto.Tensor, target: pypto.Tensor, column: Index = 0) -> None:
        pypto.assemble(block, [self.start, column], target)

    def columns(self, block: pypto.Tensor, first: int, width: int) -> pypto.Tensor:
        if width == block.shape[1]:
            return block
        return pypto.view(block, [self.size, width], [0, first], valid_shape=[self.valid, width])

    def padded(self, block: pypto.Tensor, width: int) -> pypto.Tensor:
        """The block with columns of padding up to `width`."""
        if width == block.shape[1]:
            return block
        return pypto.view(block, [self.size, width], [0, 0], valid_shape=[self.valid, block.shape[1]])

    def full(self, width: int, value: float) -> pypto.Tensor:
        return pypto.full([self.size, width], value, pypto.DT_FP32, valid_shape=[self.valid, width])

    def repeat(self, row: pypto.Tensor) -> pypto.Tensor:
        """A [1, n] row as an fp32 block. Repeating before the cast spares a task that all tiles would wait for."""
        width = row.shape[1]
        if self.size > 1:
            return to_fp32(pypto.expand_clone(row, [self.size, width], valid_shape=[self.valid, width]))
        return to_fp32(row)


ONE_ROW = Rows(0, 1, 1)


def row_of(matrix: pypto.Tensor, index: Index) -> pypto.Tensor:
    return pypto.view(matrix, [1, matrix.shape[1]], [index, 0])


def at_most(rows: int, source: pypto.Tensor) -> pypto.Tensor:
    """A gather's source needs a fixed shape."""
    return Rows(0, rows, source.shape[0]).load(source)


def counted(count: int) -> pypto.Tensor:
    """A row of 0, 1, 2 and so on."""
    tile = pypto.get_vec_tile_shapes()
    pypto.set_vec_tile_shapes(round_up(count, 8))
    numbers = pypto.arange(0.0, float(count), 1.0)
    pypto.set_vec_tile_shapes(*tile)
    return pypto.unsqueeze(numbers, 0)


def as_data(count: Index, most: int) -> pypto.Tensor:
    """A size or a loop index, from 1 to `most`, as fp32 [1, 1].

    The interpreter fills `pypto.full(count)` with 0, so we add up that many ones. A table of numbers that we kept on
    the device would lose its values when vLLM sleeps.
    """
    tile, shape = pypto.get_vec_tile_shapes(), [1, round_up(most, 8)]
    pypto.set_vec_tile_shapes(*shape)
    total = pypto.sum(pypto.full(shape, 1.0, pypto.DT_FP32, valid_shape=[1, count]), -1, True)
    pypto.set_vec_tile_shapes(*tile)
    return total


def clamp(value: Index, least: Index, most: Index) -> pypto.SymbolicScalar:
    return pypto.min(pypto.max(value, least), most)


def cast(x: pypto.Tensor, dtype: pypto.DataType) -> pypto.Tensor:
    return x if x.dtype == dtype else pypto.cast(x, dtype)


def to_fp32(x: pypto.Tensor) -> pypto.Tensor:
    return cast(x, pypto.DT_FP32)


def row_sums(x: pypto.Tensor) -> pypto.Tensor:
    """PyPTO takes a single column for a row when it reduces it, and so adds up all tokens. It needs no reducing."""
    return x if x.shape[1] == 1 else pypto.sum(x, -1, True)


def running_sum(x: pypto.Tensor, axis: int) -> pypto.Tensor:
    """From PyPTO 9.1, `cumsum` overwrites its input. Adding 0 makes a copy for it to overwrite."""
    return pypto.cumsum(pypto.add(x, 0.0), axis)


def unshared(x: pypto.Tensor) -> pypto.Tensor:
    """`x`, for arithmetic with a column, where something else reads `x` too.

    PyPTO writes a result over any operand of equal size that has no other reader. A tile of 4 x 16 or 2 x 32 is as
    large as the column spread over 8 x 8, whose later rows are then lost. Adding 0 gives it a better operand to take.
    """
    return pypto.add(x, 0.0) if 8 < x.shape[1] <= 32 else x
