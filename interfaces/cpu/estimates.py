"""The memory that PyPTO's interpreter needs for a launch.

For each loop trip, it keeps about four copies of every tensor that the trip touches, such as all experts' weights.
"""

import os

import torch

from pypto_moe.interfaces.runtime.launch import Launch
from pypto_moe.kernels import catalog
from pypto_moe.kernels.sizes import COMBINE_BLOCK, SUMMED_SLOTS, ceil_div, widened_rows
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
    return (launch.tensors["ends"][0].diff() // launch.options["blocks"].size).tolist()


def _widening(weights: torch.Tensor, given: int, room: int) -> float:
    _, height, width = weights.shape
    trips = ceil_div(height, widened_rows(height, width))
    return 4.5 * height * width * (trips * (given + 2 * room) + 2 * room)


def trip_bytes(launch: Launch, given: int, room: int = 1) -> float:
    """For one block of one expert, if the launch had the weights of `given` experts, and could widen `room` of them."""
    tensors, format = launch.having(), launch.options["format"]
    each = tensors["w13"][0].nbytes + tensors["w2"][0].nbytes
    rows = len(launch.first) + len(tensors.get("results", ()))
    weights = 4.5 * given * each
    if format.needs_widening:
        weights = (100 if format.weight is Number.SOFT_FP8 else 10) * each
        weights += _widening(tensors["w13"], given, room) + _widening(tensors["w2"], given, room)
    return weights + (8 * rows + 80 * launch.tiling.block) * launch.first.shape[1]


def _own_trip_bytes(launch: Launch) -> float:
    experts, height, _ = launch.tensors["w13"].shape
    return trip_bytes(launch, experts, len(launch.tensors.get("w13_wide", ())) // height)


def _decode(launch: Launch) -> float:
    return int((local_experts(launch) >= 0).sum()) * _own_trip_bytes(launch)


def _sorted(launch: Launch) -> float:
    results, slots = launch.tensors["results"], launch.tensors["slot_rows"]
    trips = len(launch.first) if launch.options["blocks"].is_listed else sum(divmod(len(slots), COMBINE_BLOCK))
    combining = trips * 2 * results.nbytes + 24 * slots.numel() * results.shape[1]
    return sum(blocks_by_expert(launch)) * _own_trip_bytes(launch) + combining


def _fixed(launch: Launch) -> float:
    touched = sum(launch.tensors[name].nbytes for name in ("w13", "w2", "place_results"))
    return 4.5 * launch.tiling.trips * touched + 2 * launch.tiling.block * launch.tensors["place_results"].nbytes


def _grouped(launch: Launch) -> float:
    tensors, tiling = launch.having(), launch.tiling
    w, products, out = tensors["w"], tensors["products"], tensors["out"]
    ends = tensors["ends"][:, 0].clamp(0, len(launch.first))
    blocks = (ends.diff(prepend=ends.new_zeros(1)).clamp(min=0) / tiling.block).ceil().sum().item()
    k_groups = len(tensors["scale"]) // len(w) if launch.options["int4"] else 0
    unpacking = k_groups and 80 * w[0].nbytes + 60 * k_groups * tiling.block * out.shape[1]
    slots = tensors["slot_ends"][-1, : len(out)].clamp(1, len(launch.first))
    trips = 2 + sum(ceil_div(int(block.max()), SUMMED_SLOTS) for block in slots.split(tiling.tokens))
    combining = trips * (2 * products.nbytes + 3 * out.nbytes + 16 * SUMMED_SLOTS * tiling.tokens * out.shape[1])
    return blocks * (4.5 * w.nbytes + 4 * products.nbytes + unpacking) + combining


_ESTIMATES = {
    catalog.EXPERTS_DECODE.name: _decode,
    catalog.EXPERTS_SORTED.name: _sorted,
    catalog.DECODE_LAYER.name: _fixed,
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
