"""`gate` on an NPU, against `torch.mm` and the reference."""

import pytest
import torch

import pypto_moe
from pypto_moe import reference
from support.golden import FP32_TOLERANCE, row_error


@pytest.mark.soc("910", "950")
@pytest.mark.parametrize(
    ("num_tokens", "hidden", "num_experts", "gate_dtype"),
    [
        pytest.param(35, 5120, 160, torch.float32, id="glm-4.5"),
        pytest.param(7, 7168, 256, torch.bfloat16, id="deepseek-v3-bf16-gate"),
    ],
)
def test_gate(chip_device, num_tokens, hidden, num_experts, gate_dtype):
    hidden_states = torch.randn(num_tokens, hidden).bfloat16().to(chip_device)
    gate_weight = (torch.randn(num_experts, hidden) / hidden**0.5).to(gate_dtype).to(chip_device)

    logits = pypto_moe.gate(hidden_states, gate_weight)

    golden = torch.mm(hidden_states.float(), gate_weight.float().T)
    expected = reference.gate(hidden_states.cpu(), gate_weight.cpu())

    assert logits.dtype == torch.float32
    assert row_error(logits, golden) <= FP32_TOLERANCE
    assert row_error(logits, expected) <= FP32_TOLERANCE
