"""The stored form of a `MoELayer`: its buffers, and `share`, which says which part of the layer they hold.

Version 1 had no `share`, and stored a 16-bit shared expert as a stack of one.
"""

from collections.abc import Set
from typing import Any

import torch
from torch import Tensor

from pypto_moe.interfaces.layer.messages import some
from pypto_moe.interfaces.layer.shard import Shard

VERSION = 2
SHARE = "share"  # a tensor, since a state dict's metadata is lost in safetensors and in any plain copy
PARALLELS = ("tensor", "expert")


def _owner(prefix: str) -> str:
    return f"the state dict of {prefix.rstrip('.') or 'this MoELayer'}"


def _described(share: Any, prefix: str) -> str:
    if not isinstance(share, Tensor) or share.is_meta or share.shape != (3,) or share[2].item() not in (0, 1):
        raise ValueError(
            f"{SHARE} in {_owner(prefix)} must be a tensor of the rank, the number of ranks, and 0 or 1, got {share!r}"
        )
    rank, ranks, parallel = map(int, share.tolist())
    return "the whole layer" if ranks == 1 else f"rank {rank} of {ranks} under {PARALLELS[parallel]} parallelism"


def share_of(shard: Shard) -> Tensor:
    """The rank, the number of ranks, and 1 for expert parallelism."""
    return torch.tensor([shard.rank, shard.ranks, shard.ranks > 1 and shard.parallel == "expert"], device="cpu")


def _upgrade_version_1(state: dict[str, Any], prefix: str, shared_w2: Tensor | None) -> None:
    if shared_w2 is None or not shared_w2.is_floating_point():
        return
    for key in (prefix + name for name in ("shared_w13", "shared_w2") if prefix + name in state):
        # The first release quantised a shared expert that its checkpoint kept in 16 bits.
        if f"{key}_scale" in state and state[key].dtype == torch.int8:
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
    theirs, ours = (_described(share, prefix) for share in (stored, share_of(shard)))
    if theirs != ours:
        raise ValueError(f"{_owner(prefix)} holds {theirs}, but this layer is {ours}. Load each rank's own state.")


def _converted(stored: Tensor, dtype: torch.dtype) -> Tensor | None:
    """`stored` in that type, if it loses no value. Integer weights count steps of a scale, so they are never floats."""
    if stored.dtype == dtype:
        return stored
    if stored.is_meta or stored.is_floating_point() != dtype.is_floating_point:
        return None
    converted = stored.to(dtype)
    # An integer that wraps around, as a uint8 of 200 does in int8, would survive the way back.
    common = stored.dtype if stored.is_floating_point() else torch.int64
    return converted if converted.to(common).equal(stored.to(common)) else None


def fit_to(buffers: dict[str, Tensor | None], state: dict[str, Any], prefix: str, assign: bool) -> None:
    """Give the stored tensors the types of `buffers`, or refuse them all. torch would cast them, and copy what fits."""

    def refusal(what: str) -> ValueError:
        return ValueError(
            f"{_owner(prefix)} {what}. Load it into a layer with the model, quant and dtype of the one that saved it."
        )

    for name, own in buffers.items():
        if (key := prefix + name) not in state:
            continue
        if not isinstance(stored := state[key], Tensor):
            raise TypeError(f"{name} in {_owner(prefix)} must be a torch.Tensor, got {type(stored).__name__}")
        if own is None:
            raise refusal(f"has {name}, which this layer does not")
        if stored.is_meta and not (own.is_meta or assign):
            raise ValueError(f"{name} in {_owner(prefix)} must hold values, got a tensor on the meta device")
        if stored.layout != own.layout:
            raise refusal(f"has {name} in the layout {stored.layout}, but this layer's is dense")
        if stored.shape != own.shape:
            raise refusal(f"has {name} of shape {list(stored.shape)}, but this layer's is {list(own.shape)}")
        if (converted := _converted(stored, own.dtype)) is None:
            raise refusal(f"has {name} in {stored.dtype}, whose values this layer's {own.dtype} would not keep")
        partner = name.removesuffix("_scale") if name.endswith("_scale") else f"{name}_scale"
        if buffers.get(partner) is not None and prefix + partner not in state:
            raise refusal(f"has {name} without {partner}")
        state[key] = converted.detach().contiguous() if assign else converted  # it then becomes the buffer


def require_keys(stored: Set[str], own: Set[str]) -> None:
    """As a strict load does, with torch's type of error. torch itself looks only after it has copied the rest."""
    differences = {"lacks the keys": own - stored, "has the unexpected keys": stored - own}
    if found := [f"{what} {some(sorted(keys))}" for what, keys in differences.items() if keys]:
        raise RuntimeError(f"{_owner('')} {' and '.join(found)}. To load the rest, pass strict=False.")
