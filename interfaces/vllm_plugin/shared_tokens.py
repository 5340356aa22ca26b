"""In some layouts, a rank runs the stock shared expert on other tokens than those that it routes.

Our launch then takes the shared expert's tokens, and its results are brought back to the layer's. That takes the
same exchanges as the stock shared expert.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_tp_group


class SharedTokens:
    """The layer's own tokens."""

    differ = False

    def count(self, batch: int, own: int) -> int:
        """How many there are in a batch, of which the layer has `own`."""
        return own

    def of(self, x: Tensor) -> Tensor:
        return x

    def back(self, x: Tensor, shared: Tensor, logits: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The shared expert's result and the fp32 logits, or the routes in their place, for the rows of `x`."""
        return shared, logits


class Gathered(SharedTokens):
    """FlashComm without `enable_shared_expert_dp`: a rank has a part of the weights, and so needs all tokens."""

    differ = True

    def __init__(self, executor: Any) -> None:
        self.executor = executor

    def count(self, batch: int, own: int) -> int:
        return batch

    def of(self, x: Tensor) -> Tensor:
        return self.executor._gather_sp_input(x)

    def back(self, x: Tensor, shared: Tensor, logits: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if logits is not None:
            logits = logits[get_tp_group().rank_in_group * len(x) :][: len(x)]
            if padding := len(x) - len(logits):
                logits = torch.nn.functional.pad(logits, (0, 0, 0, padding))
        return self.executor._pad_and_reduce_scatter(shared), logits


class Split(SharedTokens):
    """`enable_shared_expert_dp` without FlashComm: a rank has all the weights, and takes a share of the tokens."""

    differ = True

    def __init__(self, executor: Any) -> None:
        self.executor = executor

    def count(self, batch: int, own: int) -> int:
        return -(-own // get_tp_group().world_size)

    def of(self, x: Tensor) -> Tensor:
        return self.executor._prepare_local_dp_input(x)[0]

    def back(self, x: Tensor, shared: Tensor, logits: Tensor | None) -> tuple[Tensor, Tensor | None]:
        group, hidden = get_tp_group(), shared.shape[1]
        if logits is None:
            return group.all_gather(shared, dim=0)[: len(x)], None
        both = group.all_gather(torch.cat([shared, logits.view(shared.dtype)], 1), dim=0)[: len(x)]
        return both[:, :hidden].contiguous(), both[:, hidden:].contiguous().view(logits.dtype)
