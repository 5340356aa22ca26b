"""The shipped tilings, and the workloads that get them."""

import itertools
from dataclasses import replace

import torch

from pypto_moe.kernels.tiling.table import SHIPPED, read_table
from pypto_moe.tools.common.presets import PRESETS, TP_SIZES
from pypto_moe.tools.workloads import WORKLOADS

TABLE = {key: entry for path in sorted(SHIPPED.glob("*.json")) for key, entry in read_table(path).items()}
# The shared expert's op, and so the table, also knows models that have none.
MODELS = [*PRESETS.values(), *(replace(m, shared_experts=1) for m in PRESETS.values() if not m.shared_experts)]


def workloads_for(chip, problem):
    types = itertools.product((torch.bfloat16, torch.float32), repeat=2)
    for model, tp, (gate_dtype, dtype) in itertools.product(MODELS, TP_SIZES, types):
        if dtype == torch.bfloat16 or problem.op == "gate":
            workload = WORKLOADS[problem.op](model, problem.typical_tokens, tp, dtype, gate_dtype)
            if workload.launches(chip)[-1].problem == problem:
                yield workload
