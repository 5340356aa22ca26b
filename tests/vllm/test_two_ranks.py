"""Two real processes over gloo on loopback. A factor or an all-reduce that is lost or doubled is far off."""

import os
import subprocess
import sys

import pytest
import torch

from harness.checkpoints import checkpoint
from harness.comparison import assert_close

TP = {"tensor_parallel_size": 2}
EP = TP | {"enable_expert_parallel": True}
DP = {"data_parallel_size": 2, "enable_expert_parallel": True}
SEPARATE = ["gate", "ffn_shared_expert_quant", "select_experts"]
CASES = {  # family, switches, chip, tokens, vLLM's arguments, our kernels that must run
    "tensor parallel": ("glm4_moe", "1", "A2", 3, TP, ["moe_fusion"]),
    "tensor parallel, our experts": ("glm4_moe", "1,fused_experts", "A2", 3, TP, ["moe_fusion", "experts_decode"]),
    "expert parallel": ("deepseek_v3", "1,fused_experts", "A2", 3, EP, ["moe_fusion", "experts_decode"]),
    "data parallel": ("glm4_moe", "1,fused_experts", "A2", 3, DP, [*SEPARATE, "experts_decode"]),
    "MC2": ("glm4_moe", "1,fused_experts", "A3", 3, EP, SEPARATE),
    "all-to-all": ("glm4_moe", "1,fused_experts", "A3", 8, EP, SEPARATE),
}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.save(CASES, folder / "cases.pt")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "harness.two_ranks", folder]
    processes = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(2)]
    try:
        assert [process.wait(timeout=900) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"rank-{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("case", CASES)
def test_each_rank_matches_stock_and_transformers(ranks, case):
    family, *_, expected_kernels = CASES[case]
    for results in ranks:
        x, ours, stock, kernels = results[case]
        assert_close(ours, stock, checkpoint(family).block, x)
        assert kernels == expected_kernels


def test_dynamic_balancing_stays_stock_and_one_rank_says_so(ranks):
    message = "pypto-moe replaces 0 of 1 MoE layers\n  layer 1: stock\n    dynamic expert balancing is on"
    assert [results["balancing"] for results in ranks] == [([message], False), ([], False)]
