"""Carries our routes through vLLM-Ascend's exchange of tokens.

The exchange pads, splits or gathers the rows of the logits along with the tokens, and never reads them. So the routes
travel in a tensor of that shape: K weights, and then the bits of K ids. Where it only pads, they need not travel.
"""

import torch
from torch import Tensor


def new_slots(top_k: int, device: torch.device) -> Tensor:
    """Each id travels XORed with its slot's number. A padding row of zeros then arrives as K distinct, valid ids.

    vLLM's sleep may discard any tensor that is not a weight, so each call that needs these makes them anew.
    """
    return torch.arange(top_k, dtype=torch.int32, device=device)


def padded(weights: Tensor, ids: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Routes that stayed behind, with the padding rows that `unpack` would give."""
    if rows == len(ids):
        return weights, ids
    padding = new_slots(ids.shape[1], ids.device).expand(rows - len(ids), -1)
    return torch.nn.functional.pad(weights, (0, 0, 0, len(padding))), torch.cat([ids, padding])


def pack(slots: Tensor, carrier: Tensor, ids: Tensor) -> Tensor:
    """`carrier` is fp32 [T, E], and already has the weights in its first K columns."""
    top_k = len(slots)
    torch.bitwise_xor(ids, slots, out=carrier.view(torch.int32)[:, top_k : 2 * top_k])
    return carrier


def unpack(slots: Tensor, carrier: Tensor) -> tuple[Tensor, Tensor]:
    top_k = len(slots)
    ids = carrier.view(torch.int32)[:, top_k : 2 * top_k] ^ slots
    return carrier[:, :top_k].contiguous(), ids
