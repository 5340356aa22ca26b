"""The short list of device tests, apart from the golden tests in test_gate.py, test_moe_fusion.py and their like.

Each has a process of its own, and compiles one variant of each of its kernels.
"""

import pytest
import torch

from pypto_moe.interfaces.runtime import npu
from pypto_moe.kernels.chips import ASCEND_950
from pypto_moe.tools.common.names import GROUPED_MATMUL
from pypto_moe.tools.common.presets import PRESETS, find_model
from pypto_moe.tools.workloads import (
    WORKLOADS,
    FusedExperts,
    Gate,
    GroupedMatmul,
    LogitsAndShared,
    MoeFusion,
    MoeLayer,
    SelectExperts,
    SharedExpert,
    device,
)
from support.cases import SMALL, assert_accurate
from support.golden_cases import GOLDEN_CASES

ON_CHIP = pytest.mark.soc("910", "950")
GLM, QWEN, GROUPED = PRESETS["glm-4.5"], PRESETS["qwen3-30b-a3b"], find_model(GROUPED_MATMUL)
EAGER, REPLAY = device.check_eager, device.check_replay

# Most token counts end in a partial block.
CASES = {
    "logits_and_shared-eager": (EAGER, LogitsAndShared(GLM, 35, 8)),
    **{
        f"{kind.op}-replay": (REPLAY, kind(GLM, 16, 8)) for kind in (Gate, SelectExperts, SharedExpert, LogitsAndShared)
    },
    **{f"{name}-replay": (REPLAY, MoeFusion(model, 7, 8)) for name, model in PRESETS.items() if name != "deepseek-v3"},
    "16-bit-replay": (REPLAY, MoeFusion(GLM, 19, 8, gate_dtype=torch.bfloat16, quant="none")),
    **{
        f"fused_experts-{quant}-{tokens}-{name}": (check, FusedExperts(QWEN, tokens, ep=8, quant=quant))
        for quant in ("w8a8", "none")
        for name, check, tokens in (("eager", EAGER, 35), ("replay", REPLAY, 3), ("replay", REPLAY, 35))
    },
    "fused_experts-all-experts-replay": (REPLAY, FusedExperts(QWEN, 7, 4)),
    "moe_layer-eager": (EAGER, MoeLayer(QWEN, 3, 4)),
    "moe_layer-replay": (REPLAY, MoeLayer(GLM, 7, 8, gate_dtype=torch.bfloat16)),
    "moe_layer-16-bit-one-token-replay": (REPLAY, MoeLayer(QWEN, 1, 4, quant="none")),
    "grouped_matmul-eager": (EAGER, GroupedMatmul(GROUPED, 7)),
    "grouped_matmul-replay": (REPLAY, GroupedMatmul(GROUPED, 72, routing="random")),
    "grouped_matmul-int4-replay": (REPLAY, GroupedMatmul(GROUPED, 7, quant="w4a8")),
}


@ON_CHIP
@pytest.mark.parametrize("case", CASES)
def test_against_the_reference_and_torch_npu(chip_device, case):
    check, workload = CASES[case]
    errors = check(workload, chip_device)
    assert_accurate(errors)
    assert any("torch_npu" in name for name in errors) == (workload.why_no_golden is None)


@ON_CHIP
@pytest.mark.parametrize("kind", [MoeFusion, FusedExperts, MoeLayer])
def test_a_capture_with_no_warm_up(chip_device, kind):
    workload, runtime = kind(SMALL, 7), npu.backend().npu
    on_host = workload.arguments()
    on_device, graph = workload.to_device(on_host, chip_device), runtime.NPUGraph()
    with runtime.graph(graph):
        result = workload.call(on_device)
    graph.replay()
    assert_accurate(workload.check(on_host, result))


@ON_CHIP
@pytest.mark.sweep
def test_more_eager_launches_than_cann_has_events(chip_device):
    """PyPTO creates an event for each eager launch and never destroys it. CANN allows 65,536."""
    workload = Gate(SMALL, 3)
    on_host = workload.arguments()
    on_device = workload.to_device(on_host, chip_device)
    for _ in range(70_000):
        result = workload.call(on_device)
    assert_accurate(workload.check(on_host, result))


@pytest.mark.any_pypto
def test_the_list_covers_every_op_in_few_variants():
    counts = [len(workload.launches(ASCEND_950)) for _, workload in CASES.values()]
    assert {workload.op for _, workload in CASES.values()} == set(WORKLOADS) and 20 <= len(CASES) <= 78
    counts += [2 if "graph" in name else 1 for name in GOLDEN_CASES]  # `warmup` also compiles for eager calls
    assert sum(counts) + 3 <= 60 and max(counts) * ASCEND_950.variant_bytes <= 4e9
