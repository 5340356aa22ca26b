"""Room after the tensors that a matmul loads row-major.

PyPTO 0.2.0 loads such an operand in whole tiles, whatever their valid shape, and so reads past its end. The values go
unused, but the memory may not be mapped. A tensor whose storage lacks that room is copied. Later versions need none.
"""

from collections.abc import Collection

import torch
from torch import Tensor

from pypto_moe.interfaces.runtime import npu
from pypto_moe.interfaces.runtime.launch import Launch
from pypto_moe.kernels import releases
from pypto_moe.kernels.catalog import GATE, GROUPED_MATMUL, MOE_FUSION, SCRATCH, SHARED_EXPERT
from pypto_moe.kernels.releases import Release
from pypto_moe.kernels.sizes import ALIGNMENT, ceil_div, round_up


def occur() -> bool:
    return releases.installed() is Release.WHEEL


def _unit(tensor: Tensor) -> int:
    """A load rounds both axes of a matrix up to a multiple of this."""
    return ALIGNMENT if tensor.element_size() == 1 else 16


def _for_columns(tensor: Tensor) -> int:
    """The rows that a load of the last row runs on into."""
    columns = tensor.shape[-1]
    return ceil_div(-columns % _unit(tensor), columns)


def _for_weight(weight: Tensor, k_groups: int = 1) -> int:
    return -(weight.shape[-2] // k_groups) % _unit(weight) + _for_columns(weight)


def spare_rows(launch: Launch, nz: Collection[str]) -> dict[str, int]:
    """For each tensor that the cube loads row-major, the rows that must exist after it. `nz` names the NZ weights."""
    tensors, tiling, x = launch.tensors, launch.tiling, launch.first
    spare = {name: _for_weight(weight) for name, weight in launch.cube_weights().items() if name not in nz}
    if launch.kernel.name in (GATE.name, SHARED_EXPERT.name, MOE_FUSION.name):
        # The cube loads an operand as it is if the other has its type, or is widened to it.
        gate_weight, w13 = tensors.get("gate_weight"), tensors.get("w13")
        is_gate_operand = gate_weight is not None and x.dtype in (gate_weight.dtype, torch.float32)
        if is_gate_operand or (w13 is not None and w13.dtype == x.dtype):
            last_block = (len(x) - 1) // tiling.block * tiling.block
            spare["hidden_states"] = last_block + round_up(tiling.block, _unit(x)) - len(x) + _for_columns(x)
        if gate_weight is not None and gate_weight.dtype in (x.dtype, torch.float32) and "gate_weight" not in nz:
            spare["gate_weight"] = _for_weight(gate_weight)
    elif launch.kernel.name == GROUPED_MATMUL.name:
        spare["x"] = round_up(tiling.block, ALIGNMENT) + _for_columns(x)  # a group can start at any row
        if launch.options["repacked"]:
            spare["w"] = _for_weight(tensors["w"], len(tensors["scale"]) // len(tensors["w"]))
    elif "w13_wide" in tensors:
        spare |= {name: ALIGNMENT + _for_columns(tensors[name]) for name in ("w13_wide", "w2_wide")}
    return spare


def with_room(tensor: Tensor, rows: int, keep_values: bool = True) -> Tensor:
    """The contiguous tensor itself if its storage goes on for that many rows, and otherwise a copy that does."""
    size = tensor.numel() + rows * tensor.shape[-1]
    if (tensor.storage_offset() + size) * tensor.element_size() <= tensor.untyped_storage().nbytes():
        return tensor
    roomy = tensor.new_empty(size)[: tensor.numel()].view(tensor.shape)
    return roomy.copy_(tensor) if keep_values else roomy


def roomy_weight(weight: Tensor, k_groups: int = 1) -> Tensor:
    """A row-major weight that no launch has to copy."""
    return with_room(weight, _for_weight(weight, k_groups)) if occur() else weight


def padded(launch: Launch, nz: Collection[str] | None = None) -> Launch:
    """`nz` names the NZ weights, where their tensors do not tell."""
    if not occur():
        return launch
    nz = [name for name, weight in launch.cube_weights().items() if npu.is_nz(weight)] if nz is None else nz
    roomy = {
        name: with_room(launch.tensors[name], rows, keep_values=launch.kernel.tensors[name] is not SCRATCH)
        for name, rows in spare_rows(launch, nz).items()
        if rows
    }
    return launch.with_tensors(**roomy) if roomy else launch
