"""Room after the tensors that a matmul loads row-major.

PyPTO 0.2.0 loads such an operand in whole tiles, whatever their valid shape, and so reads past its end. The values go
unused, but the memory may not be mapped. A tensor whose storage lacks that room is copied. Later versions need none.
"""

import functools
from collections.abc import Collection

import torch
from torch import Tensor

from pypto_moe.interfaces.runtime import npu
from pypto_moe.interfaces.runtime.launch import Launch
from pypto_moe.kernels import releases
from pypto_moe.kernels.catalog import DECODE_LAYER, GATE, GROUPED_MATMUL, MOE_FUSION, SCRATCH, SHARED_EXPERT, WEIGHT
from pypto_moe.kernels.releases import Release
from pypto_moe.kernels.sizes import ALIGNMENT, ceil_div, round_up

ROWWISE_MATMULS = (GATE.name, SHARED_EXPERT.name, MOE_FUSION.name, DECODE_LAYER.name)


def is_needed() -> bool:
    return releases.installed() is Release.WHEEL


@functools.lru_cache(maxsize=1024)
def _overrun(rows: int, columns: int, item_bytes: int) -> int:
    """The rows that a load runs on into, after a matrix of this shape. It rounds both axes up."""
    unit = ALIGNMENT if item_bytes == 1 else 16
    return -rows % unit + ceil_div(-columns % unit, columns)


def _for_weight(weight: Tensor, k_groups: int = 1) -> int:
    shape = weight.shape
    return _overrun(shape[-2] // k_groups, shape[-1], weight.itemsize)


def _for_block(tensor: Tensor, block: int, present: int = 0) -> int:
    """For a load of `block` rows, of which only `present` are sure to exist."""
    return block - present + _overrun(block, tensor.shape[-1], tensor.itemsize)


def spare_rows(launch: Launch) -> dict[str, int]:
    """For each tensor that the cube loads, the rows that must exist after it if it is row-major."""
    tensors, kernel, x = launch.tensors, launch.kernel.name, launch.first
    spare = {name: _for_weight(weight) for name, weight in launch.cube_weights().items()}
    if kernel in ROWWISE_MATMULS:
        # The cube loads an operand as it is if the other has its type, or is widened to it.
        gate_weight, dtype = tensors.get("gate_weight"), x.dtype
        w13 = tensors.get("shared_w13" if kernel == DECODE_LAYER.name else "w13")
        is_gate_operand = gate_weight is not None and dtype in (gate_weight.dtype, torch.float32)
        if is_gate_operand or (w13 is not None and w13.dtype == dtype):
            block = launch.tiling.block
            spare["hidden_states"] = _for_block(x, block, (x.shape[0] - 1) % block + 1)
        if gate_weight is not None and gate_weight.dtype == torch.float32:
            spare["gate_weight"] = _for_weight(gate_weight)
    elif kernel == GROUPED_MATMUL.name:
        spare["x"] = _for_block(x, round_up(launch.tiling.block, ALIGNMENT))  # a group can start at any row
        if launch.options["repacked"]:
            spare["w"] = _for_weight(tensors["w"], tensors["scale"].shape[0] // tensors["w"].shape[0])
    elif "w13_wide" in tensors:
        spare |= {name: _for_block(tensors[name], ALIGNMENT) for name in ("w13_wide", "w2_wide")}
    return spare


def with_spare_rows(tensor: Tensor, rows: int, keep_values: bool = True) -> Tensor:
    """The contiguous tensor itself if its storage goes on for that many rows, and otherwise a copy that does."""
    size = tensor.numel() + rows * tensor.shape[-1]
    if (tensor.storage_offset() + size) * tensor.element_size() <= tensor.untyped_storage().nbytes():
        return tensor
    roomy = tensor.new_empty(size).as_strided(tensor.shape, tensor.stride())
    return roomy.copy_(tensor) if keep_values else roomy


def roomy_weight(weight: Tensor, k_groups: int = 1) -> Tensor:
    """A row-major weight that no launch has to copy."""
    return with_spare_rows(weight, _for_weight(weight, k_groups)) if is_needed() else weight


def padded(launch: Launch, nz: Collection[str] = ()) -> Launch:
    """`nz` names the NZ weights, where their tensors do not tell."""
    if not is_needed():
        return launch
    tensors, roles = launch.tensors, launch.kernel.tensors
    roomy = {
        name: with_spare_rows(tensors[name], rows, keep_values=roles[name] is not SCRATCH)
        for name, rows in spare_rows(launch).items()
        if rows and not (roles[name] is WEIGHT and (name in nz or npu.is_nz(tensors[name])))
    }
    return launch.with_tensors(**roomy) if roomy else launch
