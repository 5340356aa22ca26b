"""Which parts of `interfaces/` may import which, as docs/architecture.md says."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.any_pypto

ROOT = Path(__file__).parents[2]
ORDER = re.findall(r"^\| `interfaces/(\w+)", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for name in (f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names):
                yield from re.findall(r"pypto_moe\.interfaces\.(\w+)", name)


def loaded_by(script):
    ran = subprocess.run(
        [sys.executable, "-c", f"{script}\nimport sys; print(*sys.modules)"], capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr
    return ran.stdout.split()


def test_no_import_runs_upward():
    upward = []
    for path in (ROOT / "interfaces").rglob("*.py"):
        part = path.relative_to(ROOT / "interfaces").parts[0].removesuffix(".py")
        upward += [(path, other) for other in imported_parts(path) if ORDER.index(other) > ORDER.index(part)]
    assert upward == []


def test_the_reference_imports_nothing_that_it_checks():
    assert list(imported_parts(ROOT / "interfaces/reference.py")) == []


def test_a_call_on_an_npu_loads_no_cpu_tool():
    loaded = loaded_by(
        """
from unittest import mock
import torch
import pypto
from pypto_moe import moe_fusion
from pypto_moe.interfaces.runtime import npu

torch_npu = mock.MagicMock(**{"get_npu_format.return_value": 2})
npu.holds, npu.chip = lambda tensor: True, lambda: npu.ASCEND_910
with (
    mock.patch.dict("sys.modules", torch_npu=torch_npu) as modules,
    mock.patch("pypto.frontend.parser.entry.JitCallableWrapper.__call__") as launch,
):
    torch_npu.npu.is_current_stream_capturing.return_value = False
    moe_fusion(torch.ones(8, 64), torch.ones(3, 64).bfloat16(), 2, True, None, None, *[None] * 5)
    print(*modules)
launch.assert_called_once()
"""
    )
    assert "pypto_moe.kernels.moe_fusion" in loaded
    assert [name for name in loaded if name.startswith("pypto_moe.interfaces.cpu")] == []


def test_serving_imports_no_engine():
    modules = [f"pypto_moe.interfaces.serving.{path.stem}" for path in (ROOT / "interfaces/serving").glob("*.py")]
    loaded = loaded_by(f"import sys; sys.modules.update(vllm=None, vllm_ascend=None); import {', '.join(modules)}")
    assert set(modules) <= set(loaded) and not any("vllm_plugin" in name for name in loaded)


def test_loading_a_kernel_leaves_the_programs_logging_alone():
    script = """
import logging
from pypto_moe.interfaces.runtime.launch import load_kernel
from pypto_moe.kernels.catalog import GATE
load_kernel(GATE)
assert (logging.root.level, logging.root.handlers) == (logging.WARNING, [])
"""
    assert "pypto" in loaded_by(script)
