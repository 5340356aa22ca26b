"""The stored form of a `MoELayer`. It is the layer's buffers, except that a 16-bit shared expert is a stack of one."""

from typing import Any

from torch import Tensor

VERSION = 1
SHARED = ("shared_w13", "shared_w2")


def require_known(version: int, prefix: str) -> None:
    if version != VERSION:
        raise ValueError(
            f"the state dict of {prefix.rstrip('.') or 'this MoELayer'} has format version {version}, and this "
            f"pypto-moe reads version {VERSION}. Upgrade pypto-moe, or build the layer from its model again."
        )


def to_stored(state: dict[str, Any], prefix: str) -> None:
    for key in (prefix + name for name in SHARED):
        if key in state and state[key].is_floating_point():
            state[key] = state[key][None]


def from_stored(state: dict[str, Any], prefix: str, shared_w2: Tensor | None) -> None:
    """`shared_w2` is that of the layer which loads."""
    if shared_w2 is None or not shared_w2.is_floating_point():
        return
    for key in (prefix + name for name in SHARED if prefix + name in state):
        # 0.1.0 quantised a shared expert that its checkpoint kept in 16 bits.
        if f"{key}_scale" in state:
            state[key] = (state[key] * state.pop(f"{key}_scale")).to(shared_w2.dtype)
        elif state[key].dim() == 3:
            state[key] = state[key].squeeze(0)
