"""Times whole layers each way, exchanges and second streams included, so that a lost overlap counts."""

import functools
import statistics
from collections.abc import Callable, Sequence

import torch

from pypto_moe.interfaces.runtime import npu
from pypto_moe.interfaces.runtime.npu import schedules, turns
from pypto_moe.interfaces.serving.choices import Times
from pypto_moe.interfaces.serving.peers import Peers
from pypto_moe.interfaces.serving.trial import STOCK, TrialLayer

LAYERS = 8  # in a row, as in the model: the same layer again would find its weights in the L2 cache
WARM_UPS = 2
SAMPLES = 11

Runs = dict[str, Callable[[], object]]  # by way


def _medians(runs: Runs, layers: int) -> Times:
    return {way: statistics.median(us) / layers for way, us in turns.samples_us(runs, WARM_UPS, SAMPLES).items()}


@torch.inference_mode()
def time_ways(kind: Sequence[TrialLayer], tokens: int, replayed: bool, peers: Peers) -> Times:
    """Microseconds a layer, on the slowest rank."""
    layers, runtime = kind[:LAYERS], npu.backend().npu
    x = layers[0].example(tokens)

    def run(way: str) -> None:
        for layer in layers:
            layer.call(x, way)

    runs: Runs = {way: functools.partial(run, way) for way in (STOCK, *layers[0].ways)}
    graphs = {way: runtime.NPUGraph() for way in runs if replayed}

    def capture() -> None:
        for way, graph in graphs.items():
            with runtime.graph(graph):
                run(way)
            runs[way] = graph.replay

    try:
        with layers[0].batch(tokens), schedules.as_captured(replayed):
            # A step of its own: no rank may replay an exchange that another has failed to capture.
            peers.attempt(capture, f"capturing {tokens} tokens")
            by_rank = peers.attempt(lambda: _medians(runs, len(layers)), f"timing {tokens} tokens")
    finally:
        for graph in graphs.values():
            graph.reset()  # its Notify ids and memory are needed for vLLM's graphs
    return {way: max(times[way] for times in by_rank) for way in runs}
