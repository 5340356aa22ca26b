"""The memory that PyPTO's interpreter needs for a launch.

For each loop trip, it keeps about four copies of every tensor that the trip touches, such as all experts' weights.
"""

import os

import torch

from pypto_moe.interfaces.runtime.launch import Launch
from pypto_moe.kernels import catalog
from pypto_moe.kernels.sizes import COMBINE_BLOCK
from pypto_moe.kernels.specs import Number


def local_experts(launch: Launch) -> torch.Tensor:
    """For each slot of a decode launch, its local expert, or -1."""
    ids, table, count = launch.tensors["topk_ids"], launch.tensors.get("expert_map"), len(launch.tensors["w13"])
    if table is not None:
        known = ids.clamp(0, table.shape[1] - 1)
        ids = torch.where(known == ids, table[0, known.long()], -1)
    return torch.where((ids >= 0) & (ids < count), ids, -1)


def blocks_by_expert(launch: Launch) -> list[int]:
    """Of a sorted launch."""
    return (launch.tensors["ends"][0].diff() // launch.tiling.block).tolist()


def trip_bytes(launch: Launch, given: int) -> float:
    """For one block of one expert, if the launch had the weights of `given` experts."""
    tensors, format = launch.having(), launch.options["format"]
    each = tensors["w13"][0].nbytes + tensors["w2"][0].nbytes
    rows = len(launch.first) + len(tensors.get("results", ()))
    unpacking = 0 if format.allows_nz else 100 if format.weight is Number.SOFT_FP8 else 10
    return (4.5 * given + unpacking) * each + (8 * rows + 80 * launch.tiling.block) * launch.first.shape[1]


def _decode(launch: Launch) -> float:
    return int((local_experts(launch) >= 0).sum()) * trip_bytes(launch, len(launch.tensors["w13"]))


def _sorted(launch: Launch) -> float:
    results, slots = launch.tensors["results"], launch.tensors["slot_rows"]
    combining = sum(divmod(len(slots), COMBINE_BLOCK)) * 2 * results.nbytes + 24 * slots.numel() * results.shape[1]
    return sum(blocks_by_expert(launch)) * trip_bytes(launch, len(launch.tensors["w13"])) + combining


def _grouped(launch: Launch) -> float:
    tensors, tiling = launch.having(), launch.tiling
    w, products, out = tensors["w"], tensors["products"], tensors["out"]
    ends = tensors["ends"][:, 0].clamp(0, len(launch.first))
    blocks = (ends.diff(prepend=ends.new_zeros(1)).clamp(min=0) / tiling.block).ceil().sum().item()
    k_groups = len(tensors["scale"]) // len(w) if launch.options["int4"] else 0
    unpacking = k_groups and 80 * w[0].nbytes + 60 * k_groups * tiling.block * out.shape[1]
    trips = (len(out) // tiling.tokens + 2) * (len(products) // tiling.chunk + 1)
    combining = trips * (2 * products.nbytes + 3 * out.nbytes + 24 * tiling.tokens * out.shape[1])
    return blocks * (4.5 * w.nbytes + 4 * products.nbytes + unpacking) + combining


_ESTIMATES = {
    catalog.EXPERTS_DECODE.name: _decode,
    catalog.EXPERTS_SORTED.name: _sorted,
    catalog.GROUPED_MATMUL.name: _grouped,
}


def needed_bytes(launch: Launch) -> float:
    """0 for a kernel that `splitting` can always make small enough."""
    estimate = _ESTIMATES.get(launch.kernel.name)
    return estimate(launch) if estimate else 0


def require_memory(launch: Launch) -> None:
    """Refuse a launch that would need most of this machine's memory."""
    limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 0.6
    if (needed := needed_bytes(launch)) > limit:
        raise ValueError(
            f"{launch.problem.op if launch.problem else launch.kernel} would need about {needed / 1e9:.0f} GB in "
            f"PyPTO's interpreter, of {limit / 1e9:.0f} GB allowed. On the CPU, pass fewer tokens or experts."
        )
