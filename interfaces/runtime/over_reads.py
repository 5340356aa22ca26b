"""Room after the tensors that a matmul loads row-major.

PyPTO 0.2.0 loads such an operand in whole tiles, whatever their valid shape, and so reads past its end. The values go
unused, but the memory may not be mapped. A tensor whose storage lacks that room is copied. Later versions need none.
"""

import functools
from collections.abc import Collection

import torch
from torch import Tensor

from pypto_moe.interfaces.runtime.cpu import toolchain
from pypto_moe.interfaces.runtime.launch import Launch
from pypto_moe.kernels.config import ALIGNMENT, ceil_div, round_up


@functools.cache
def occur() -> bool:
    return toolchain.pypto_version() == "0.2.0"


def _unit(tensor: Tensor) -> int:
    """A load rounds both axes of a matrix up to a multiple of this."""
    return ALIGNMENT if tensor.element_size() == 1 else 16


def _for_columns(tensor: Tensor) -> int:
    """The rows that a load of the last row runs on into."""
    return ceil_div(-tensor.shape[-1] % _unit(tensor), tensor.shape[-1])


def _for_weight(weight: Tensor) -> int:
    return -weight.shape[-2] % _unit(weight) + _for_columns(weight)


def spare_rows(launch: Launch, nz: Collection[int]) -> dict[int, int]:
    """For each tensor that the cube loads row-major, the rows that must exist after it. `nz` names the NZ weights."""
    tensors = launch.tensors
    spare = {index: _for_weight(tensors[index]) for index in launch.weights if index not in nz}
    if launch.kernel in ("gate", "moe_fusion"):
        (x, gate_weight, *_), block = tensors, launch.config[-1].block
        cube_dtype = x.dtype if x.dtype == gate_weight.dtype else torch.float32  # any other is widened first
        if x.dtype == cube_dtype:
            last_block = (len(x) - 1) // block * block
            spare[0] = last_block + round_up(block, _unit(x)) - len(x) + _for_columns(x)
        if gate_weight.dtype == cube_dtype:
            spare[1] = _for_weight(gate_weight)
    elif launch.kernel == "grouped_matmul_finalize_routing":
        tiling, (products,) = launch.config[-1], launch.scratch
        spare[0] = round_up(tiling.block, ALIGNMENT) + _for_columns(tensors[0])  # a group can start at any row
        spare[products] = tiling.chunk + _for_columns(tensors[products])
    return spare


def with_room(tensor: Tensor, rows: int, keep_values: bool = True) -> Tensor:
    """The contiguous tensor itself if its storage goes on for that many rows, and otherwise a copy that does."""
    size = tensor.numel() + rows * tensor.shape[-1]
    if (tensor.storage_offset() + size) * tensor.element_size() <= tensor.untyped_storage().nbytes():
        return tensor
    roomy = tensor.new_empty(size)[: tensor.numel()].view(tensor.shape)
    return roomy.copy_(tensor) if keep_values else roomy


def roomy_weight(weight: Tensor) -> Tensor:
    """A row-major weight that no launch has to copy."""
    return with_room(weight, _for_weight(weight)) if occur() else weight


def padded(launch: Launch, nz: Collection[int]) -> Launch:
    if not occur():
        return launch
    tensors = list(launch.tensors)
    for index, rows in spare_rows(launch, nz).items():
        tensors[index] = with_room(tensors[index], rows, keep_values=index not in launch.scratch)
    return launch._replace(tensors=tuple(tensors))
