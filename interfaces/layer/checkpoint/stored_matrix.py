"""One weight matrix of a checkpoint, in whatever form it is stored."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from pypto_moe.interfaces.layer.checkpoint.named_tensors import NamedTensors
from pypto_moe.interfaces.layer.checkpoint.quantization import Scheme
from pypto_moe.interfaces.layer.source import ALL, Projection
from pypto_moe.interfaces.ops import checks

# What is appended to a weight's name, for the tensors that go with it.
SCALES = ("_scale", "_scale_inv")  # both multiply
OFFSETS = ("_offset", "_offset_second", "_zero_point")
COMPANIONS = (*SCALES, *OFFSETS, "_scale_second", "_packed", "_shape", "_g_idx")

INTEGERS = (torch.int8, torch.int32, torch.int64)
SCALE_TYPES = (*checks.FLOAT, torch.float8_e8m0fnu, torch.uint8)
E2M1 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]


def _signed_nibbles(packed: Tensor, axis: int) -> Tensor:
    """Two int4 values in each int8, the first in its low half."""
    return torch.stack([packed << 4 >> 4, packed >> 4], axis + 1).flatten(axis, axis + 1)


def _fp4_nibbles(packed: Tensor, axis: int) -> Tensor:
    return packed.new_tensor(E2M1, dtype=torch.float32)[_signed_nibbles(packed.view(torch.int8), axis).int() & 15]


def scale_of(tensors: NamedTensors, weight: str) -> str | None:
    return next((weight + suffix for suffix in SCALES if weight + suffix in tensors), None)


@dataclass
class StoredMatrix:
    tensors: NamedTensors
    name: str
    scheme: Scheme
    shape: tuple[int, int]  # [out, in]
    stack: int = 0  # how many experts the tensor holds on a leading axis, if it has one
    transposed: bool = False

    @property
    def scale_name(self) -> str | None:
        return scale_of(self.tensors, self.name)

    @property
    def form(self) -> str:
        if self.scale_name is None:
            return "16 bits"
        return (
            str(self.scheme)
            + (" in groups" if self._has("_scale_second") else "")
            + ("" if self.scheme.symmetric else " with zero points")
        )

    def _has(self, suffix: str) -> bool:
        return self.name + suffix in self.tensors

    def _read(
        self, name: str, shape: list[int], dtypes: tuple[torch.dtype, ...], expert: int, index: list[slice]
    ) -> Tensor:
        """`shape`, `index` and the result are one expert's, as [out, in]."""
        if self.transposed:
            shape, index = shape[::-1], index[::-1]
        if self.stack:
            shape, index = [self.stack, *shape], [slice(expert, expert + 1), *index]
        part = self.tensors.read(name, shape, dtypes, tuple(index))
        part = part[0] if self.stack else part
        return part.T if self.transposed else part

    def _unpacked(
        self,
        name: str,
        shape: list[int],
        expert: int,
        index: list[slice],
        *,
        axis: int,
        per_word: int,
        dtypes: tuple[torch.dtype, ...],
        unpack: Callable[[Tensor, int], Tensor],
    ) -> Tensor:
        """Part of a matrix that holds `per_word` neighbours along `axis` in each element."""
        start, stop, _ = index[axis].indices(shape[axis])
        shape, index = list(shape), list(index)
        shape[axis], index[axis] = (
            math.ceil(shape[axis] / per_word),
            slice(start // per_word, math.ceil(stop / per_word)),
        )
        return unpack(self._read(name, shape, dtypes, expert, index), axis).narrow(axis, start % per_word, stop - start)

    def _from_int32(self, name: str, shape: list[int], expert: int, index: list[slice], axis: int) -> Tensor:
        try:
            from compressed_tensors.compressors import unpack_from_int32
        except ImportError as error:
            needs = "is packed, which needs: pip install 'compressed-tensors>=0.17'"
            raise ImportError(f"{self.tensors.stored_name(name)} of {self.tensors.where} {needs}") from error
        bits = 4 if self.scheme.number == "int4" else 8

        def unpack(words: Tensor, axis: int) -> Tensor:
            return unpack_from_int32(words, bits, torch.Size(size * 32 // bits for size in words.shape), axis)

        return self._unpacked(
            name, shape, expert, index, axis=axis, per_word=32 // bits, dtypes=(torch.int32,), unpack=unpack
        )

    def _values(self, expert: int, index: list[slice]) -> Tensor:
        """The quantised numbers, as int8 or fp32."""
        name, shape, number = self.name, list(self.shape), self.scheme.number
        if self._has("_packed"):
            return self._from_int32(f"{name}_packed", shape, expert, index, axis=1)
        if number == "fp4":
            dtypes = (torch.int8, torch.uint8)
            return self._unpacked(name, shape, expert, index, axis=1, per_word=2, dtypes=dtypes, unpack=_fp4_nibbles)
        if number == "int4" and self.tensors.shape(name)[-2:] == [shape[0] // 2, shape[1]]:  # by ModelSlim
            return self._unpacked(
                name, shape, expert, index, axis=0, per_word=2, dtypes=checks.INT8, unpack=_signed_nibbles
            )
        return self._read(name, shape, (torch.float8_e4m3fn,) if number == "fp8" else checks.INT8, expert, index)

    def _grid(self, name: str, block: tuple[int, int] | None, dtypes: tuple[torch.dtype, ...], expert: int) -> Tensor:
        """A value for each block, as [rows, columns]. With no `block`, one for each output channel."""
        stored, outputs = self.tensors.shape(name), self.shape[0]
        leading = [self.stack] if self.stack else []
        if block is None and stored in ([*leading, *own] for own in ([], [1], [1, 1], [outputs])):
            whole = self.tensors.read(name, stored, dtypes)
            return (whole[expert] if self.stack else whole).reshape(-1, 1).expand(outputs, 1)
        return self._read(name, self._grid_shape(block), dtypes, expert, [ALL, ALL])

    def _grid_shape(self, block: tuple[int, int] | None) -> list[int]:
        return [math.ceil(size / each) for size, each in zip(self.shape, block or (1, self.shape[1]), strict=True)]

    def _spread(self, grid: Tensor, block: tuple[int, int] | None, index: list[slice]) -> Tensor:
        """The grid's value at each element of a part of the matrix, in a shape that broadcasts."""
        if block is None:
            return grid[index[0]]
        rows, columns = (torch.arange(size) // each for size, each in zip(self.shape, block, strict=True))
        if self._has("_g_idx"):  # GPTQ grouped the columns in another order
            columns = self.tensors.read(name := f"{self.name}_g_idx", [self.shape[1]], INTEGERS).long()
            if columns.min() < 0 or columns.max() >= grid.shape[1]:
                raise self.tensors.error(name, f"must hold groups from 0 to {grid.shape[1] - 1}")
        return grid[:, columns[index[1]]][rows[index[0]]]

    def _scales(self, name: str, block: tuple[int, int] | None, expert: int, index: list[slice]) -> Tensor:
        grid = self._grid(name, block, SCALE_TYPES, expert)
        grid = (grid.float() - 127).exp2() if grid.dtype == torch.uint8 else grid.float()  # a byte is an exponent
        return self._spread(grid, block, index)

    def _zero_points(self, expert: int, index: list[slice]) -> Tensor:
        name, block = f"{self.name}_zero_point", self.scheme.block
        if name not in self.tensors:
            raise self.tensors.error(str(self.scale_name), "is asymmetric by its config, but has no zero point")
        if self._has("_packed") and math.prod(self.tensors.shape(name)) > 1:
            return self._spread(self._from_int32(name, self._grid_shape(block), expert, [ALL, ALL], 0), block, index)
        return self._spread(self._grid(name, block, INTEGERS, expert), block, index)

    def _require_no_offsets(self) -> None:
        for name in (self.name + suffix for suffix in OFFSETS if self._has(suffix)):
            if self.tensors.read(name, self.tensors.shape(name), (*SCALE_TYPES, *INTEGERS, torch.float8_e4m3fn)).any():
                raise self.tensors.error(name, "is not zero: this asymmetric quantisation is not supported")

    def read(self, expert: int, rows: slice, columns: slice) -> Projection:
        """Integers with one scale for each output channel stay as they are. Other quantised forms become fp32."""
        index = [rows, columns]
        if self.scheme.symmetric:
            self._require_no_offsets()
        if self.scale_name is None:
            name = f"{self.name}_packed" if self._has("_packed") else self.name
            if name != self.name or self.tensors.has_8_bits(name):
                raise self.tensors.error(name, "must have a weight_scale, since it is quantised")
            return Projection(self._read(name, list(self.shape), checks.FLOAT, expert, index).T)

        values, scales = self._values(expert, index), self._scales(self.scale_name, self.scheme.block, expert, index)
        if not self.scheme.symmetric:
            values = values.float() - self._zero_points(expert, index)
        if self._has("_scale_second"):  # ModelSlim's scale for each group, on top of the channel's
            groups = math.prod(self.tensors.shape(name := f"{self.name}_scale_second")[-1:])
            values = values * self._scales(name, (1, math.ceil(self.shape[1] / max(groups, 1))), expert, index)
        if values.dtype == torch.int8 and self.scheme.block is None:
            return Projection(values.T, scales[:, 0])
        return Projection((values * scales).T)
