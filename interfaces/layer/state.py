"""The stored form of a `MoELayer`: its buffers, and `share`, which says which part of the layer they hold.

Version 1 had no `share`, and stored a 16-bit shared expert as a stack of one.
"""

from typing import Any

import torch
from torch import Tensor

from pypto_moe.interfaces.layer.shard import Shard

VERSION = 2
SHARE = "share"  # a tensor, since a state dict's metadata is lost in safetensors and in any plain copy
PARALLELS = ("tensor", "expert")


def _owner(prefix: str) -> str:
    return f"the state dict of {prefix.rstrip('.') or 'this MoELayer'}"


def _described(rank: int, ranks: int, parallel: int) -> str:
    return "the whole layer" if ranks == 1 else f"rank {rank} of {ranks} under {PARALLELS[parallel]} parallelism"


def share_of(shard: Shard) -> Tensor:
    """The rank, the number of ranks, and 1 for expert parallelism."""
    return torch.tensor([shard.rank, shard.ranks, shard.ranks > 1 and shard.parallel == "expert"], device="cpu")


def _upgrade_version_1(state: dict[str, Any], prefix: str, shared_w2: Tensor | None) -> None:
    if shared_w2 is None or not shared_w2.is_floating_point():
        return
    for key in (prefix + name for name in ("shared_w13", "shared_w2") if prefix + name in state):
        # The first release quantised a shared expert that its checkpoint kept in 16 bits.
        if f"{key}_scale" in state:
            state[key] = (state[key] * state.pop(f"{key}_scale")).to(shared_w2.dtype)
        elif state[key].dim() == 3:
            state[key] = state[key].squeeze(0)


def to_buffers(state: dict[str, Any], prefix: str, version: int | None, shard: Shard, shared_w2: Tensor | None) -> None:
    """Leave only buffers in a stored state. `shard` and `shared_w2` are those of the layer that loads it."""
    if version not in (None, *range(1, VERSION + 1)):
        raise ValueError(
            f"{_owner(prefix)} has format version {version}, and this pypto-moe reads versions up to {VERSION}. "
            "Upgrade pypto-moe, or build the layer from its model again."
        )
    if (stored := state.pop(prefix + SHARE, None)) is None:
        return _upgrade_version_1(state, prefix, shared_w2)
    theirs, ours = (_described(*map(int, share.tolist())) for share in (stored, share_of(shard)))
    if theirs != ours:
        raise ValueError(f"{_owner(prefix)} holds {theirs}, but this layer is {ours}. Load each rank's own state.")
