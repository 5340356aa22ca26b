"""Compiling ahead of graph capture."""

import inspect
from collections.abc import Callable, Iterable

import torch

from pypto_moe.interfaces.ops import checks
from pypto_moe.interfaces.runtime.npu import reservations, schedules
from pypto_moe.kernels.tiling.problem import EAGER_BUCKETS, EAGER_EXPERT_BUCKETS, MAX_TOKENS


def _takes_input_ids(layer: Callable[..., object]) -> bool:
    original = getattr(layer, "_orig_mod", layer)  # of a compiled module
    return "input_ids" in inspect.signature(getattr(original, "forward", original)).parameters


def warmup(
    layer: Callable[..., object],
    example: torch.Tensor,
    *,
    max_tokens: int = MAX_TOKENS,
    tokens: Iterable[int] = (),
) -> None:
    """Compile the kernel variants that `layer` uses: eagerly up to `max_tokens` tokens, and in graphs of `tokens`.

    `layer` is called with zeros of the width, dtype and device of `example`, once for each range of token counts.
    If it has a parameter `input_ids`, that gets zeros too.
    """
    checks.token_matrix("example", example, checks.FLOAT, "H", checks.MAX_WIDTH)
    max_tokens = checks.integer("max_tokens", max_tokens, 1, MAX_TOKENS)
    captured = {checks.integer("tokens", count, 1, MAX_TOKENS) for count in tokens}
    # The routed experts' ranges reach into the last range of the decode ops, which needs no call of its own.
    tops = sorted({min(top, max_tokens) for top in (*EAGER_BUCKETS[:-1], *EAGER_EXPERT_BUCKETS)}, reverse=True)

    def call(count: int) -> None:
        ids = {"input_ids": example.new_zeros(count, dtype=torch.int64)} if _takes_input_ids(layer) else {}
        layer(example.new_zeros(count, example.shape[1]), **ids)

    with torch.no_grad():
        # These sizes only stand for their ranges. torch.compile might make a graph for each, and soon reach its limit.
        with schedules.as_captured(False), torch.compiler.set_stance("force_eager"):
            with reservations.expecting(max([max_tokens, *captured]) / tops[0]):
                call(tops[0])
            for count in tops[1:]:
                call(count)
        graphs = torch._dynamo.config.recompile_limit + len(captured)
        with schedules.as_captured(), torch._dynamo.config.patch(recompile_limit=graphs):
            for count in sorted(captured):
                call(count)
