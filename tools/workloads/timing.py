"""Times calls on an NPU as a model makes them. docs/measuring.md gives the method."""

import itertools
import statistics
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from pypto_moe.interfaces.runtime import npu
from pypto_moe.interfaces.runtime.npu import turns
from pypto_moe.kernels.sizes import ceil_div, round_up
from pypto_moe.tools.workloads import device
from pypto_moe.tools.workloads.base import Arguments, Workload

Call = Callable[[], Any]

WARM_UPS = 3
ROUNDS = 21
CALLS_PER_GRAPH = 60  # a model's layers. More copies of the weights than this would go unused
EAGER_CALLS = 12  # in a sample. PyPTO takes one of CANN's 65,536 events for each eager launch, for good
L2_OVERFLOW = 2  # the weights that are read before the same ones come again, in sizes of L2
MOST_COPIED_BYTES = 4 << 30  # for each side
FILLER_WEIGHTS = 6  # divides CALLS_PER_GRAPH, so that no graph ends on the weight that the next one starts with
FILLER_TOKENS, FILLER_DEPTH = 16, 4096
FILLER = "filler"


class Time(NamedTuple):
    us: float  # the median of the rounds
    spread_us: float  # from their 10th percentile to their 90th

    @classmethod
    def of(cls, samples: list[float]) -> "Time":
        low, *_, high = statistics.quantiles(samples, n=10, method="inclusive")
        return cls(statistics.median(samples), high - low)

    def beats(self, other: "Time") -> bool:
        """Whether this is shorter by more than either spread."""
        return other.us - self.us > max(self.spread_us, other.spread_us)


def weight_copies(workload: Workload, arguments: Arguments) -> int:
    """Enough to overflow L2, as far as a graph's length and the device's memory allow."""
    if not (read := workload.weight_bytes(arguments)):
        return 1
    wanted = ceil_div(L2_OVERFLOW * npu.chip().l2_bytes, read)
    return max(1, min(wanted, CALLS_PER_GRAPH, MOST_COPIED_BYTES // workload.held_bytes(arguments)))


def fillers_needed(workload: Workload) -> int:
    """Before each call. Where too few copies of the weights fit to overflow L2, more fillers read the rest."""
    sizes, overflow = workload.arguments(values=False), L2_OVERFLOW * npu.chip().l2_bytes
    if not (read := workload.weight_bytes(sizes)):
        return 1
    lacking = overflow // weight_copies(workload, sizes) - read
    return max(1, ceil_div(lacking * FILLER_WEIGHTS, overflow))


def rotating(workload: Workload, on_host: Arguments, target: torch.device, call: Callable[[Arguments], Any]) -> Call:
    """`call` with the next copy of the weights each time. A model's layer never finds its weights in L2."""
    first = workload.to_device(on_host, target)
    others = [first | workload.copied_weights(on_host, target) for _ in range(weight_copies(workload, on_host) - 1)]
    copies = itertools.cycle([first, *others])
    return lambda: call(next(copies))


def _filler(target: torch.device) -> Call:
    """A stock matmul in the place of a layer's attention.

    Its weights overflow L2 too, so that it takes the same time whatever runs between its calls.
    """
    columns = round_up(ceil_div(L2_OVERFLOW * npu.chip().l2_bytes, FILLER_WEIGHTS * FILLER_DEPTH * 2), 64)
    x = torch.ones(FILLER_TOKENS, FILLER_DEPTH, dtype=torch.bfloat16, device=target)
    weights = itertools.cycle([x.new_ones(FILLER_DEPTH, columns) for _ in range(FILLER_WEIGHTS)])
    return lambda: torch.mm(x, next(weights))


def _repeated(times: int, *calls: Call) -> Call:
    def run() -> None:
        for call in calls * times:
            call()

    return run


def under_replay(sides: Mapping[str, Call], target: torch.device, fillers: int = 1) -> dict[str, Time]:
    """What one call of each side adds to a graph of filler ops, and under `FILLER` the time of those before a call."""
    filler = _repeated(fillers, _filler(target))
    layers = {FILLER: (filler,)} | {name: (filler, call) for name, call in sides.items()}
    graphs = {name: device.capture(_repeated(CALLS_PER_GRAPH, *calls))[0] for name, calls in layers.items()}
    samples = turns.samples_us({name: graph.replay for name, graph in graphs.items()}, WARM_UPS, ROUNDS)
    added = {name: [us - alone for us, alone in zip(samples[name], samples[FILLER], strict=True)] for name in sides}
    times = {name: Time.of([us / CALLS_PER_GRAPH for us in each]) for name, each in (samples | added).items()}
    if lost := [name for name in sides if times[name].us <= 0]:
        raise RuntimeError(
            f"a graph took no longer with the timed calls ({', '.join(lost)}) than without them. "
            "Is another program using this NPU?"
        )
    return times


def eagerly(sides: Mapping[str, Call]) -> dict[str, Time]:
    """One call in a row of eager ones, which the host or the device sets, whichever is slower.

    There is no filler: the host's time would hide behind it, and PyPTO starts no eager launch early.
    """
    samples = turns.samples_us({name: _repeated(EAGER_CALLS, call) for name, call in sides.items()}, WARM_UPS, ROUNDS)
    return {name: Time.of([us / EAGER_CALLS for us in each]) for name, each in samples.items()}
