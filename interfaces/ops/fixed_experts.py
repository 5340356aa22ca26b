"""The launch of the routed experts on a fixed schedule, alone or with the rest of their layer."""

from typing import Any

from torch import Tensor

from pypto_moe.interfaces.ops.experts import Stacks, unscaled_dtype
from pypto_moe.interfaces.runtime import targets, tilings
from pypto_moe.interfaces.runtime.launch import Launch
from pypto_moe.interfaces.runtime.npu import schedules
from pypto_moe.kernels.catalog import DECODE_LAYER
from pypto_moe.kernels.specs import UNQUANTIZED, W8A8, Routing
from pypto_moe.kernels.tiling.problem import FIXED_BUCKETS, Problem, bucket

MOST_TOKENS_ALONE = 4  # without the rest of their layer, the routed experts of more tokens are faster sorted
ROUTED_ALONE = {"shared_format": W8A8, "shared_transposed": (False, False), "gate_tiling": None, "shared_tiling": None}


def serves(x: Tensor, stacks: Stacks, known_ids: int) -> bool:
    """Sorting pays with more tokens, and where other ranks hold experts, whose places would stay unused."""
    is_decode = x.shape[0] <= FIXED_BUCKETS[-1] and schedules.is_captured(x)
    return is_decode and stacks.num_experts >= known_ids and stacks.format in (W8A8, UNQUANTIZED)


def launch(x: Tensor, stacks: Stacks, routing: Routing, routes: dict[str, Any], out: Tensor) -> Launch:
    """`routes` has the kernel's tensors that choose the experts."""
    num_tokens, hidden = x.shape
    block = bucket(num_tokens, FIXED_BUCKETS)
    most_used = routing.top_k if block == 1 else min(stacks.num_experts, block * routing.top_k)
    problem = Problem("moe_layer", block, hidden, most_used, stacks.intermediate, stacks.operands)
    choice = tilings.choose(targets.target_chip(x), problem)
    dtype = unscaled_dtype(stacks.format, x.dtype)
    scratch = {"place_results": x.new_empty(choice.tiling.places * block, hidden, dtype=dtype)}
    tensors = {"hidden_states": x, **stacks.tensors, **routes, **scratch, "out": out.unsqueeze(1)}
    return Launch(DECODE_LAYER, tensors, stacks.options | ROUTED_ALONE | {"routing": routing}, choice)
