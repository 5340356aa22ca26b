"""The programs in examples/."""

import runpy
import sys
from pathlib import Path

import torch

from pypto_moe.interfaces.runtime import npu
from support.cases import assert_identical

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_model_code(capsys):
    runpy.run_path(str(EXAMPLES / "model_code.py"), run_name="__main__")
    assert "add up to 2.50\nshared expert: [4, 5120] torch.bfloat16" in capsys.readouterr().out


def test_graph_capture(npu_device, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setitem(sys.modules, "torch_npu", npu.backend())
    example = runpy.run_path(str(EXAMPLES / "graph_capture.py"))
    layer, x = example["RouterAndSharedExpert"](npu_device), torch.randn(1, 5120).bfloat16().to(npu_device)
    assert_identical(example["capture"](layer, torch.zeros_like(x), 1)(x), layer(x))
