"""torch's default device and dtype have no effect on a layer that is built."""

import contextlib

import pytest
import torch

from pypto_moe import MoELayer
from support import checkpoints, quantized
from support.cases import assert_identical


@contextlib.contextmanager
def default(setter, value, usual):
    setter(value)
    try:
        yield
    finally:
        setter(usual)


DEFAULTS = [
    lambda: torch.device("meta"),
    lambda: default(torch.set_default_device, "meta", None),
    lambda: default(torch.set_default_dtype, torch.bfloat16, torch.float32),
    lambda: default(torch.set_default_dtype, torch.float64, torch.float32),
]


def assert_unaffected(build):
    expected = build()
    for context in DEFAULTS:
        with context():
            layer = build()
        assert layer.config == expected.config
        assert_identical(tuple(layer.buffers()), tuple(expected.buffers()))


def test_a_plain_checkpoint_and_its_block(tmp_path):
    block = checkpoints.save(tmp_path)
    assert_unaffected(lambda: MoELayer.from_checkpoint(tmp_path, 1, device="cpu"))
    assert_unaffected(lambda: MoELayer.from_transformers(block))


@pytest.mark.parametrize("form", [name for name in quantized.FORMS if "fp4" in name or name == "fp8 in blocks"])
def test_a_quantised_checkpoint(tmp_path, form):
    quantized.save(tmp_path, quantized.FORMS[form])
    assert_unaffected(lambda: MoELayer.from_checkpoint(tmp_path, 1))
