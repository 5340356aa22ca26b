"""What PyPTO's launches share with vLLM on a device: Notify ids and streams."""

from typing import Any

from vllm.config import CUDAGraphMode

from pypto_moe.kernels.chips import Chip
from pypto_moe.kernels.sizes import round_up

# A graph with any PyPTO launch in it takes in PyPTO's two AI CPU streams, and the runtime ties each to the graph.
NOTIFY_IDS_PER_GRAPH = 6
STREAMS_PER_GRAPH = 2
OUR_SHARE = 0.5  # the rest is for vLLM's own graphs and for HCCL, whose needs we cannot count
VARYING_STEP = ("enable_adaptive_verification", "num_speculative_tokens_per_batch_size")  # options of speculation


def _decode_sizes(config: Any, listed: list[int]) -> set[int]:
    """Those of the target model's decode graphs, which hold whole requests. The list has the draft model's too."""
    compilation, speculation = vars(config.compilation_config), config.speculative_config
    step = 1 + (speculation.num_speculative_tokens if speculation else 0)  # tokens of one request
    most = min(step * config.scheduler_config.max_num_seqs, max(listed, default=0))
    if any(getattr(speculation, option, None) for option in VARYING_STEP):
        return {size for size in listed if size <= most}
    if (requests := compilation.get("decode_cudagraph_capture_request_sizes")) is None:  # before 0.35
        return {rounded for size in listed if (rounded := round_up(size, step)) <= most}
    most = min(most, compilation.get("max_decode_cudagraph_capture_tokens") or most)
    return {step * min(count, most // step) for count in requests} - {0}


def captured_sizes(config: Any) -> list[int]:
    compilation, mode = config.compilation_config, config.compilation_config.cudagraph_mode
    if config.model_config.enforce_eager or mode == CUDAGraphMode.NONE:
        return []
    listed = list(compilation.cudagraph_capture_sizes or ())
    sizes = _decode_sizes(config, listed) if mode.separate_routine() else set()
    if mode.mixed_mode() != CUDAGraphMode.NONE:
        mixed = vars(compilation).get("prefill_cudagraph_capture_token_sizes")  # from 0.35
        sizes.update(listed if mixed is None else mixed)
    return sorted(sizes)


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
