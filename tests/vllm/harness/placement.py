"""Where the experts lie when they are balanced: none in the slot of its own number, so a lost mapping shows."""

import json
import os
from pathlib import Path
from unittest import mock

from vllm.distributed.eplb.eplb_state import EplbState

from harness import scratch

EXPERT_IN_SLOT = [(5 * slot + 3) % 16 for slot in range(16)]


def placed():
    """From 0.30, the loader puts the weights into these slots meanwhile, as if the balancing had moved them."""
    return mock.patch.object(EplbState, "build_initial_global_physical_to_logical_map", return_value=EXPERT_IN_SLOT)


def balance(arguments):
    """For the first model runner, on two ranks."""
    devices = [{"device_expert": EXPERT_IN_SLOT[:8]}, {"device_expert": EXPERT_IN_SLOT[8:]}]
    path = Path(scratch.name, f"experts-{os.getpid()}.json")
    path.write_text(json.dumps({"moe_layer_count": 1, "layer_list": [{"device_list": devices}]}))
    os.environ["DYNAMIC_EPLB"] = "true"
    arguments["additional_config"]["eplb_config"] = {"dynamic_eplb": True, "expert_map_path": str(path)}
