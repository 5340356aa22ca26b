"""The programs in examples/."""

import re
import runpy
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import pypto_moe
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


def test_the_page_on_model_code_quotes_the_glm_example():
    """tests/vllm runs the example, and these blocks, unlike the page's others, cannot run without vLLM."""
    quotes = re.findall(r"^```py\n(.*?)^```", (EXAMPLES.parent / "docs/model-code.md").read_text(), re.M | re.S)
    source = "".join(path.read_text() for path in EXAMPLES.glob("vllm_glm/pypto_glm/*.py"))
    assert quotes and all(quote in source or textwrap.indent(quote, "    ") in source for quote in quotes)


@pytest.mark.parametrize(
    ("block", "launch", "error", "message"),
    [
        ("mlp", print, TypeError, "block must be a torch.nn.Module, got a str"),
        (torch.nn.Module(), None, TypeError, "launch must be callable, got a NoneType"),
        (torch.nn.Module(), print, RuntimeError, "while a worker of vLLM-Ascend loads the model"),
    ],
)
def test_a_block_cannot_be_fused(block, launch, error, message):
    with pytest.raises(error, match=message):
        pypto_moe.fuse_vllm_block(block, launch)


def test_widen_is_not_taken_for_its_truth():
    with pytest.raises(TypeError, match="widen must be True or False, got 'no'"):
        pypto_moe.fuse_vllm_block(torch.nn.Module(), print, widen="no")
