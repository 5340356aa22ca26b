"""The shipped tilings, and the workloads that get them."""

import itertools

import pytest
import torch

from pypto_moe.kernels.tiling.table import SHIPPED, read_table
from pypto_moe.tools.common.names import TP_SIZES
from pypto_moe.tools.common.presets import PRESETS
from pypto_moe.tools.common.presets import gate_dtype as served_gate_dtype
from pypto_moe.tools.workloads import WORKLOADS, MoeFusion
from support.models import changed

TABLE = {key: entry for path in sorted(SHIPPED.glob("*.json")) for key, entry in read_table(path).items()}
TYPES = (torch.float32, torch.bfloat16)


def without_shared_expert(model):
    return changed(model, shared_experts=0, gated_shared=False)


# The shared expert's op, and so the table, also knows models that have none.
MODELS = [
    *PRESETS.values(),
    *(without_shared_expert(m) if m.shared_experts else changed(m, shared_experts=1) for m in PRESETS.values()),
]


def workloads_for(chip, problem):
    kind = WORKLOADS[problem.op]
    models = [model for model in MODELS if problem.hidden in (0, model.hidden)]
    for model, tp, quant, gate_dtype, dtype in itertools.product(models, TP_SIZES, kind.quants_for(chip), TYPES, TYPES):
        if dtype == torch.bfloat16 or problem.op == "gate":
            workload = kind(model, problem.typical_tokens, tp, dtype, gate_dtype, quant)
            if workload.launches(chip)[-1].problem == problem:
                yield workload


def plugin_forms():
    """Each `moe_fusion` that the plugin calls for a preset, at one token."""
    for name, model in PRESETS.items():
        for gate_dtype in TYPES[:1] if served_gate_dtype(name) == "fp32" else TYPES:
            label = f"{name} {gate_dtype} gate"
            yield pytest.param(MoeFusion(without_shared_expert(model), 1, gate_dtype=gate_dtype), id=f"{label} alone")
            for tp, quant in itertools.product((1, 8), ("w8a8", "none") if model.shared_experts else ()):
                yield pytest.param(
                    MoeFusion(model, 1, tp, gate_dtype=gate_dtype, quant=quant), id=f"{label} tp{tp} {quant}"
                )
