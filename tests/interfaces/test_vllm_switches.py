"""The parts of the vLLM plugin that need no vLLM. The rest is tested in tests/vllm/."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from pypto_moe.interfaces.vllm_plugin import entry, releases, switches

pytestmark = [pytest.mark.any_pypto, pytest.mark.quick]

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("text", "ops"),
    [
        ("", ()),
        ("0", ()),
        ("1", switches.DEFAULT_OPS),
        ("auto", switches.DEFAULT_OPS),
        ("Auto,fused_experts", (*switches.DEFAULT_OPS, "fused_experts")),
        ("1, fused_experts,gate,select_experts", switches.OPS),
        ("-moe_fusion", ("ffn_shared_expert_quant",)),
        ("select_experts,gate", ("gate", "select_experts")),
    ],
)
def test_switches(text, ops):
    assert switches.parse(text) == ops
    assert switches.measures(text) == text.lower().startswith("auto")


@pytest.mark.parametrize(
    ("text", "widening"),
    [("1", "never"), ("auto", "timed"), ("auto,-widen", "never"), ("1,widen", "always"), ("auto,widen", "timed")],
)
def test_widening(text, widening):
    assert switches.widening(text).value == widening and switches.parse(text) == switches.DEFAULT_OPS


def test_only_a_release_module_imports_vllm_ascend():
    sources = (ROOT / "interfaces").rglob("*.py")
    importers = {path.name for path in sources if re.search(r"(from|import) vllm_ascend", path.read_text())}
    assert importers == {"common.py", *(f"{module}.py" for module in releases.RELEASES)}


def test_the_serving_guide_has_the_table_of_tested_deployments():
    table = runpy.run_path(ROOT / "tests/vllm/deployments.py")["table"]()
    assert f"\n\n{table}\n\n" in (ROOT / "docs/serving.md").read_text()


def test_a_misspelt_switch_stops_the_start(monkeypatch):
    monkeypatch.setenv("PYPTO_MOE_VLLM", "1,fused_expert")
    with pytest.raises(ValueError, match=r"PYPTO_MOE_VLLM .* Did you mean fused_experts"):
        entry.register()


def test_the_entry_point_imports_nothing_heavy_when_off(monkeypatch):
    monkeypatch.delenv("PYPTO_MOE_VLLM", raising=False)
    code = """import sys, importlib.metadata as m
m.entry_points(group="vllm.general_plugins")["pypto_moe"].load()()
print({"torch", "pypto", "torch_npu", "vllm"} & set(sys.modules))"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
