"""Compiling ahead of graph capture."""

from collections.abc import Callable, Iterable

import torch

from pypto_moe.interfaces import checks
from pypto_moe.kernels.tiling.problem import BUCKETS, EXPERT_BUCKETS, MAX_TOKENS


def warmup(
    layer: Callable[[torch.Tensor], object],
    example: torch.Tensor,
    *,
    max_tokens: int = MAX_TOKENS,
    tokens: Iterable[int] = (),
) -> None:
    """Compile every kernel variant that `layer` uses for up to `max_tokens` tokens.

    `layer` is called with zeros of the width, dtype and device of `example`, once for each range of token counts.
    Name the sizes that you will capture in `tokens`: PyPTO also prepares a schedule at the first call of each size.
    """
    checks.token_matrix("example", example, checks.FLOAT, "H", checks.MAX_WIDTH)
    max_tokens = checks.integer("max_tokens", max_tokens, 1, MAX_TOKENS)
    # The top of each range: a larger launch later would free a table of PyPTO's that a captured graph points to.
    # The last range of the decode ops has no such table, and the routed experts' ranges reach into it.
    counts = {min(top, max_tokens) for top in (*BUCKETS[:-1], *EXPERT_BUCKETS)}
    counts.update(checks.integer("tokens", count, 1, MAX_TOKENS) for count in tokens)
    with torch.no_grad():
        for count in sorted(counts, reverse=True):  # PyPTO sizes some buffers by the largest launch so far
            layer(example.new_zeros(count, example.shape[1]))
