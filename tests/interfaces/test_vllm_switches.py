"""The parts of the vLLM plugin that need no vLLM. The rest is tested in tests/vllm/."""

import subprocess
import sys

import pytest

from pypto_moe.interfaces.vllm_plugin import entry, switches

pytestmark = pytest.mark.any_pypto


@pytest.mark.parametrize(
    ("text", "ops"),
    [
        ("", ()),
        ("0", ()),
        ("1", switches.DEFAULT_OPS),
        ("1, fused_experts", switches.OPS),
        ("-moe_fusion", switches.SEPARATE_OPS),
        ("select_experts,gate", ("gate", "select_experts")),
    ],
)
def test_switches(text, ops):
    assert switches.parse(text) == ops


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
