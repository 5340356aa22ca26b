"""What PyPTO's launches share with vLLM on a device: Notify ids and streams."""

from typing import Any

from vllm.config import CUDAGraphMode

from pypto_moe.kernels.chips import Chip

# A graph with any PyPTO launch in it takes in PyPTO's two AI CPU streams, and the runtime ties each to the graph.
NOTIFY_IDS_PER_GRAPH = 6
STREAMS_PER_GRAPH = 2
OUR_SHARE = 0.5  # the rest is for vLLM's own graphs and for HCCL, whose needs we cannot count


def captured_sizes(config: Any) -> list[int]:
    compilation = config.compilation_config
    if config.model_config.enforce_eager or compilation.cudagraph_mode == CUDAGraphMode.NONE:
        return []
    sizes = sorted(compilation.cudagraph_capture_sizes or ())
    if compilation.cudagraph_mode.mixed_mode() != CUDAGraphMode.NONE:
        return sizes
    # Only decode steps are captured, and vLLM drops the sizes that no such step can have.
    step = 1 + (config.speculative_config.num_speculative_tokens if config.speculative_config else 0)
    return [size for size in sizes if step <= size <= step * config.scheduler_config.max_num_seqs]


def stock_modes(config: Any, layers: int, chip: Chip) -> dict[str, str]:
    """The kinds of graph that have no room for our launches in this many layers, each with the reason."""
    mode, sizes = config.compilation_config.cudagraph_mode, len(captured_sizes(config))
    routines = [mode.decode_mode(), mode.mixed_mode()] if mode.separate_routine() else [mode]
    room = int(OUR_SHARE * min(chip.notify_ids / NOTIFY_IDS_PER_GRAPH, chip.streams / STREAMS_PER_GRAPH))
    graphs_per_size, reasons = 0, {}
    for routine in filter(None, routines):  # decode first, where a launch gains most
        graphs_per_size += layers if routine == CUDAGraphMode.PIECEWISE else 1
        if (graphs := graphs_per_size * sizes) > room:
            other_mode = 'set "cudagraph_mode": "FULL_DECODE_ONLY", or ' if routine == CUDAGraphMode.PIECEWISE else ""
            reasons[routine.name] = (
                f"{routine.name} graphs stay stock: {graphs:,} graphs with our launches would take "
                f"{graphs * NOTIFY_IDS_PER_GRAPH:,} of the chip's {chip.notify_ids:,} Notify ids and "
                f"{graphs * STREAMS_PER_GRAPH:,} of its {chip.streams:,} streams, and we take at most {OUR_SHARE:.0%}. "
                f"In --compilation-config, {other_mode}capture at most {room // graphs_per_size} sizes"
            )
    return reasons
