"""Carries our routes through vLLM-Ascend's exchange of tokens.

The exchange pads, splits or gathers the rows of the logits along with the tokens, and never reads them. So the routes
travel in a tensor of that shape: K weights, and then the bits of K ids.
"""

import functools

import torch
from torch import Tensor


@functools.cache
def slots(top_k: int, device: torch.device) -> Tensor:
    """Each id travels XORed with its slot's number. A padding row of zeros then arrives as K distinct, valid ids."""
    return torch.arange(top_k, dtype=torch.int32, device=device)


def pack(carrier: Tensor, ids: Tensor) -> Tensor:
    """`carrier` is fp32 [T, E], and already has the weights in its first K columns."""
    top_k = ids.shape[1]
    torch.bitwise_xor(ids, slots(top_k, ids.device), out=carrier.view(torch.int32)[:, top_k : 2 * top_k])
    return carrier


def unpack(top_k: int, carrier: Tensor) -> tuple[Tensor, Tensor]:
    ids = carrier.view(torch.int32)[:, top_k : 2 * top_k] ^ slots(top_k, carrier.device)
    return carrier[:, :top_k].contiguous(), ids
