"""Compiling ahead of graph capture."""

from collections.abc import Callable, Iterable

import torch

from pypto_moe.interfaces import checks
from pypto_moe.interfaces.runtime import reservations, schedules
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
    Name the sizes that you will capture in `tokens`: they get a schedule that is built once and kept on the device.
    """
    checks.token_matrix("example", example, checks.FLOAT, "H", checks.MAX_WIDTH)
    max_tokens = checks.integer("max_tokens", max_tokens, 1, MAX_TOKENS)
    captured = {checks.integer("tokens", count, 1, MAX_TOKENS) for count in tokens}
    # The routed experts' ranges reach into the last range of the decode ops, which needs no call of its own.
    tops = sorted({min(top, max_tokens) for top in (*BUCKETS[:-1], *EXPERT_BUCKETS)}, reverse=True)

    def call(count: int) -> None:
        layer(example.new_zeros(count, example.shape[1]))

    with torch.no_grad():
        with schedules.keeping(False):
            with reservations.expecting(max([max_tokens, *captured]) / tops[0]):
                call(tops[0])
            for count in tops[1:]:
                call(count)
        with schedules.keeping():
            for count in sorted(captured):  # the smallest gain most, should there be too many to keep
                call(count)
