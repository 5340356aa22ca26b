"""Times several alternatives in turn, so that a drifting clock or a busy neighbour favours none."""

from collections.abc import Callable, Mapping

from pypto_moe.interfaces.runtime import npu


def samples_us(runs: Mapping[str, Callable[[], object]], warm_ups: int, rounds: int) -> dict[str, list[float]]:
    """The device time of each run in each round after the warm-ups."""
    timed = [{name: npu.elapsed_us(run) for name, run in runs.items()} for _ in range(warm_ups + rounds)]
    return {name: [times[name] for times in timed[warm_ups:]] for name in runs}
