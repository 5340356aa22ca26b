"""PyPTO's schedulers run on the chip's AI CPUs, which other software uses too."""

import os

import torch

from pypto_moe.interfaces.runtime.log import warn_once

SAME_CLUSTER = "PYPTO_LAUNCH_SCHED_SAME_CLUSTER"
HCCL_MODE = "HCCL_OP_EXPANSION_MODE"


def share() -> None:
    """Keep the schedulers from waiting for AI CPUs that others hold. PyPTO reads its variable at each compile."""
    if os.environ.setdefault(SAME_CLUSTER, "false") != "false":
        warn_once(f"pypto-moe: Set {SAME_CLUSTER}=false: a launch may time out waiting for one cluster of AI CPUs.")
    has_exchanges = torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1
    # This one changes every exchange of the program, so it is the user's to set.
    if has_exchanges and os.environ.get(HCCL_MODE, "AI_CPU") == "AI_CPU":
        warn_once(f"pypto-moe: Set {HCCL_MODE}=AIV: HCCL may otherwise take the AI CPUs that PyPTO's schedulers need.")
