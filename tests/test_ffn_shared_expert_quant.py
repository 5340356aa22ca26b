"""`ffn_shared_expert_quant` on an NPU, against torch_npu's ops and the reference."""

import pytest
import torch

import pypto_moe
from pypto_moe import reference
from support.golden import FFN_TOLERANCE, STOCK_FFN_TOLERANCE, int8_weight, row_error


@pytest.mark.soc("910", "950")
@pytest.mark.parametrize(
    ("num_tokens", "hidden", "intermediate", "dtype"),
    [
        pytest.param(35, 5120, 192, torch.bfloat16, id="glm-4.5-tp8"),
        pytest.param(7, 7168, 256, torch.float16, id="deepseek-v3-tp8-fp16"),
    ],
)
def test_w8a8(torch_npu, chip_device, num_tokens, hidden, intermediate, dtype):
    on_host = (
        torch.randn(num_tokens, hidden).to(dtype),
        *int8_weight(hidden, 2 * intermediate, scale_dtype=dtype),
        *int8_weight(intermediate, hidden, scale_dtype=dtype),
    )
    hidden_states, w13, w13_scale, w2, w2_scale = (tensor.to(chip_device) for tensor in on_host)
    w13, w2 = pypto_moe.to_nz(w13), pypto_moe.to_nz(w2)

    result = pypto_moe.ffn_shared_expert_quant(hidden_states, w13, w13_scale, w2, w2_scale)

    x, x_scale = torch_npu.npu_dynamic_quant(hidden_states)
    gate_up = torch_npu.npu_quant_matmul(x, w13, w13_scale.float(), output_dtype=torch.int32)  # not scaled yet
    inner, inner_scale = torch_npu.npu_dequant_swiglu_quant(
        gate_up, weight_scale=w13_scale.float(), activation_scale=x_scale, activate_left=True, quant_mode=1
    )
    golden = torch_npu.npu_quant_matmul(inner, w2, w2_scale.float(), pertoken_scale=inner_scale, output_dtype=dtype)
    expected = reference.ffn_shared_expert_quant(*on_host)

    assert result.dtype == dtype
    assert row_error(result, golden) <= STOCK_FFN_TOLERANCE
    assert row_error(result, expected) <= FFN_TOLERANCE


@pytest.mark.soc("910", "950")
@pytest.mark.parametrize(("num_tokens", "hidden", "intermediate"), [pytest.param(19, 5120, 192, id="glm-4.5-tp8")])
def test_bf16(torch_npu, chip_device, num_tokens, hidden, intermediate):
    on_host = (
        torch.randn(num_tokens, hidden).bfloat16(),
        (torch.randn(hidden, 2 * intermediate) / hidden**0.5).bfloat16(),
        (torch.randn(intermediate, hidden) / intermediate**0.5).bfloat16(),
    )
    hidden_states, w13, w2 = (tensor.to(chip_device) for tensor in on_host)

    result = pypto_moe.ffn_shared_expert_quant(hidden_states, pypto_moe.to_nz(w13), None, pypto_moe.to_nz(w2), None)

    golden = torch.mm(torch_npu.npu_swiglu(torch.mm(hidden_states, w13)), w2)
    expected = reference.ffn_shared_expert_quant(hidden_states.cpu(), w13.cpu(), None, w2.cpu(), None)

    assert result.dtype == torch.bfloat16
    assert row_error(result, golden) <= STOCK_FFN_TOLERANCE
    assert row_error(result, expected) <= FFN_TOLERANCE
