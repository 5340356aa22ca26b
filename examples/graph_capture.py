"""Capture a layer in an NPUGraph, and replay it with new tokens. This needs an NPU."""

from collections.abc import Callable

import torch
import torch_npu
from model_code import HIDDEN, RouterAndSharedExpert

import pypto_moe

Results = tuple[torch.Tensor, ...]
Layer = Callable[[torch.Tensor], Results]


def capture(layer: Layer, example: torch.Tensor, max_tokens: int) -> Layer:
    """`layer` for inputs like `example`, as one graph replay. Each call overwrites the last one's results.

    `max_tokens` is the most that `layer` will ever get, in a graph or not.
    """
    pypto_moe.warmup(layer, example, max_tokens=max_tokens, tokens=[len(example)])  # compiles now, not in the capture
    static_input, graph = example.clone(), torch_npu.npu.NPUGraph()
    with torch_npu.npu.graph(graph):
        results = layer(static_input)

    def replay(hidden_states: torch.Tensor) -> Results:
        static_input.copy_(hidden_states)
        graph.replay()
        return results

    return replay


if __name__ == "__main__":
    batch = torch.zeros(16, HIDDEN, dtype=torch.bfloat16, device="npu")
    step = capture(RouterAndSharedExpert("npu"), batch, max_tokens=8192)
    for _ in range(3):
        _, ids, _ = step(torch.randn_like(batch))
        print(f"experts of the first token: {ids[0].tolist()}")
