"""Modelled cycles of PyPTO's own GLM-4.5 example kernels. docs/performance.md gives the method."""

from pypto_moe.tools.common.presets import PRESETS
from pypto_moe.tools.workloads.base import Workload

TOKENS = (1, 4, 7, 16, 24, 32, 64, 100, 128, 256, 512, 1024)
CYCLES = {
    "gate": (43234, 43234, 43234, 43234, 43234, 43234, 43234, 73223, 73223, 135561, 229068, 447251),
    "select_experts": (18027, 21108, 21708, 22308, 23789, 25187, 37708, 53113, 73479, 112042, 190581, 345864),
    "ffn_shared_expert_quant": (
        64764, 82050, 109843, 93389, 109107, 98212, 107405, 129538, 127050, 254143, 501296, 1010648
    ),
    "moe_fusion": (68394, 86661, 131431, 90897, 115208, 98833, 132946, 184549, 169103, 283063, 521184, 986451),
}  # fmt: skip


def cycles(workload: Workload) -> int | None:
    """Upstream's figure, where it has one for these sizes. It always has fp32 gate weights."""
    fits = workload.model == PRESETS["glm-4.5"] and (workload.tp == 8 or not workload.nz_weights)
    if fits and workload.quant == "w8a8" and workload.op in CYCLES and workload.tokens in TOKENS:
        return CYCLES[workload.op][TOKENS.index(workload.tokens)]
    return None
