import pytest
import torch

import pypto_moe

pytestmark = pytest.mark.any_pypto


def test_quantize_per_channel_by_hand():
    weight = torch.tensor([[254.0, 0.0, -1.0], [1.0, 0.0, 0.25], [3.0, 0.0, 0.0]])
    quantized, scale = pypto_moe.quantize_per_channel(weight)
    assert quantized.tolist() == [[127, 0, -127], [0, 0, 32], [2, 0, 0]]  # 0.5 and 1.5 go to even
    assert scale.tolist() == pytest.approx([2, 1, 1 / 127])


def test_quantize_stacked_and_transposed_weights():
    weight = torch.randn(3, 24, 40).bfloat16().mT
    quantized, scale = pypto_moe.quantize_per_channel(weight)
    assert quantized.is_contiguous() and (quantized.dtype, scale.dtype, scale.shape) == (
        torch.int8,
        torch.float32,
        (3, 24),
    )
    assert ((quantized * scale[:, None] - weight).abs() <= scale[:, None] * 0.5001).all()


@pytest.mark.parametrize(
    ("weight", "error", "message"),
    [
        (torch.ones(4), ValueError, "shape"),
        (torch.ones(2, 2, dtype=torch.int8), TypeError, "floating-point"),
        (torch.tensor([[1.0, torch.nan]]), ValueError, "finite"),
        ([[1.0]], TypeError, "torch.Tensor"),
    ],
)
def test_quantize_refuses(weight, error, message):
    with pytest.raises(error, match=f"weight must .*{message}"):
        pypto_moe.quantize_per_channel(weight)


def test_cpu_weights_stay_row_major():
    weight = torch.randint(-127, 128, (64, 32), dtype=torch.int8).T
    assert pypto_moe.to_nz(weight).is_contiguous() and torch.equal(pypto_moe.to_nz(weight), weight)
