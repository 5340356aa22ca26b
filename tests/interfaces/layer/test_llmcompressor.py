"""What the real llmcompressor writes. LLMCOMPRESSOR_PYTHON names an interpreter that has it."""

import copy
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import support
from pypto_moe import MoELayer
from pypto_moe.interfaces.model.comparison import row_error
from support import families
from support.checkpoints import error_of_source

pytestmark = pytest.mark.sweep

ROUTERS = ["lm_head", "re:.*gate$", "re:.*router$"]


def preset(scheme, *ignored):
    return {"targets": "Linear", "scheme": scheme, "ignore": [*ROUTERS, *ignored]}


MIXED = {"scheme": {"W8A8": [r"re:.*\.experts\.\d+\..*"], "W4A16": ["Linear"]}, "ignore": ROUTERS}
# name: family, recipe, and the types of the routed and the shared weights under quant="w8a8"
JOBS = {
    "w8a8": ("glm4_moe", preset("W8A8"), torch.int8, torch.int8),
    "fp8-channel": ("glm4_moe", preset("FP8_DYNAMIC"), torch.int8, torch.int8),
    "fp8-block": ("qwen3_moe", preset("FP8_BLOCK"), torch.int8, None),
    "w4a16": ("mixtral", preset("W4A16"), torch.int8, None),
    "w4a16-asymmetric": ("qwen3_moe", preset("W4A16_ASYM"), torch.int8, None),
    "w4a8": ("qwen3_moe", preset("W4A8"), torch.int8, None),
    "w8a16": ("granitemoe", preset("W8A16"), torch.int8, None),
    "float-shared": ("qwen2_moe", preset("W4A16", "re:.*shared_expert.*"), torch.int8, torch.bfloat16),
    "regex-beats-class": ("glm4_moe", MIXED, torch.int8, torch.int8),
}
HIDDEN = 256  # groups of 128 must divide it


def model_of(family):
    return families.small_model(family, hidden_size=HIDDEN)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    if not (python := os.environ.get("LLMCOMPRESSOR_PYTHON")) and not importlib.util.find_spec("llmcompressor"):
        pytest.skip("needs llmcompressor, here or in LLMCOMPRESSOR_PYTHON")
    folder = tmp_path_factory.mktemp("llmcompressor")
    for family in {family for family, *_ in JOBS.values()}:
        model_of(family).save_pretrained(folder / family)
    (folder / "jobs.json").write_text(json.dumps({name: job[:2] for name, job in JOBS.items()}))
    script = Path(support.__file__).with_name("llmcompressor_job.py")
    subprocess.run([python or sys.executable, script, folder], check=True, cwd=folder)
    return folder


def block_with(family, weights):
    block = copy.deepcopy(families.moe_block(model_of(family)))
    for expert in range(families.EXPERTS):
        gate, up, down = (weights.pop(f"experts.{expert}.{name}_proj") for name in ("gate", "up", "down"))
        block.experts.gate_up_proj[expert], block.experts.down_proj[expert] = torch.cat([gate, up]), down
    for name, weight in weights.items():
        block.get_submodule(name).weight.copy_(weight)
    return block


@pytest.mark.parametrize("name", JOBS)
def test_its_output_means_the_same_to_us(folder, name):
    family, _, routed_type, shared_type = JOBS[name]
    block = block_with(family, torch.load(folder / f"{name}.pt"))
    assert error_of_source(folder / name, block) < 0.006  # llmcompressor rounds its products to bf16

    layer = MoELayer.from_checkpoint(folder / name, 1)
    shared = getattr(layer, "shared_w2", None)
    assert (layer.w2.dtype, None if shared is None else shared.dtype) == (routed_type, shared_type)
    x = families.tokens(2, HIDDEN)[0]
    assert row_error(layer(x.bfloat16()), block(x[None])[0]) < 0.05
