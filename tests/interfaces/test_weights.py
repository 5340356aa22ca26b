import pytest
import torch

import pypto_moe
from support import stand_in

pytestmark = [pytest.mark.any_pypto, pytest.mark.quick]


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


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(64, 32), (3, 5, 7)])
def test_dequantize_undoes_int8(shape, dtype):
    weight, scale = pypto_moe.quantize_per_channel(torch.randn(shape))
    wide = pypto_moe.dequantize(weight, scale, dtype)
    assert wide.is_contiguous() and wide.equal((weight * scale.unsqueeze(-2)).to(dtype))


@pytest.mark.parametrize("scale_dtype", [torch.uint8, torch.float8_e8m0fnu])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_dequantize_undoes_mxfp8(is_transposed, scale_dtype):
    weight, scale = pypto_moe.quantize_mx(torch.randn(128, 8) * torch.logspace(-3, 3, 128)[:, None])
    scale[1, 2, 0], scale[0, 3, 1] = 255, 0
    powers = scale.view(torch.float8_e8m0fnu).double()
    wanted = torch.stack([weight[row].double() * powers[row // 64, :, row // 32 % 2] for row in range(128)])
    if is_transposed:
        weight, scale = weight.mT.contiguous().mT, scale.transpose(0, 1).contiguous().transpose(0, 1)
    wide = pypto_moe.dequantize(weight, scale.view(scale_dtype))
    torch.testing.assert_close(wide, wanted.bfloat16(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("intermediate", [32, 24])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_widened_nz_weight_is_launched_with_no_copy(launches, is_transposed, intermediate):
    pairs = [
        pypto_moe.quantize_per_channel(torch.randn(shape)) for shape in ((64, 2 * intermediate), (intermediate, 64))
    ]
    stored = [(pypto_moe.to_nz(w.mT).mT if is_transposed else pypto_moe.to_nz(w), scale) for w, scale in pairs]
    w13, w2 = (pypto_moe.dequantize(*pair) for pair in stored)
    pypto_moe.ffn_shared_expert_quant(torch.ones(3, 64).bfloat16(), w13, None, w2, None)
    for name, wide, (weight, scale) in zip(("w13", "w2"), (w13, w2), pairs, strict=True):
        assert launches[-1].named[name].data_ptr() == wide.data_ptr()
        assert stand_in.as_the_cube_reads(wide).equal((weight * scale).bfloat16())


INT8, FP8 = torch.ones(64, 8, dtype=torch.int8), torch.ones(64, 8).to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((INT8, torch.ones(64)), ValueError, r"scale must have shape \[8\], got \[64\]"),
        ((INT8, torch.ones(8, dtype=torch.uint8)), TypeError, r"scale must have dtype .*float32, got torch.uint8"),
        ((INT8, None), TypeError, "scale must be a torch.Tensor, got NoneType"),
        ((FP8, torch.ones(2, 8, dtype=torch.uint8)), ValueError, r"scale must have shape \[1, 8, 2\], got \[2, 8\]"),
        ((INT8.float(), torch.ones(8)), TypeError, r"weight must have dtype torch.int8 or .*, got torch.float32"),
        ((INT8, torch.ones(8), torch.int8), ValueError, "dtype must be .*, got torch.int8"),
        ((INT8, torch.full((8,), 1e5), torch.float16), ValueError, "100000 overflows torch.float16"),
    ],
)
def test_dequantize_names_what_it_wanted_and_what_it_got(arguments, error, message):
    with pytest.raises(error, match=message):
        pypto_moe.dequantize(*arguments)


def test_dequantize_refuses_a_product_beyond_fp32():
    with pytest.raises(ValueError, match=r"3e\+40 overflows torch.bfloat16"):
        pypto_moe.dequantize(torch.full((2, 2), 100, dtype=torch.int8), torch.full((2,), 3e38))


@pytest.mark.parametrize(
    "prepare",
    [
        lambda weight: pypto_moe.quantize_per_channel(weight),
        lambda weight: pypto_moe.quantize_mx(weight),
        lambda weight: pypto_moe.dequantize(weight.char(), weight[0]),
        lambda weight: pypto_moe.pack_int4(weight.char()[None], weight[:1]),
    ],
)
def test_a_weight_that_is_not_loaded_yet_is_refused(prepare):
    with pytest.raises(ValueError, match="weight must hold values, got a tensor on the meta device"):
        prepare(torch.empty(64, 8, device="meta"))
