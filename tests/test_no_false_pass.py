"""Where an NPU is expected and cannot be reached, nothing quietly runs on the CPU or skips."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from pypto_moe.interfaces.runtime import npu

pytestmark = pytest.mark.any_pypto

BROKEN = "raise ImportError('libhccl.so: cannot open shared object file')"
NO_DEVICE = "class npu:\n    is_available = lambda: False"


@pytest.fixture
def with_torch_npu(tmp_path, monkeypatch):
    def install(source, is_expected=npu.is_expected):
        monkeypatch.setattr(npu, "is_expected", is_expected)
        if source:
            (tmp_path / "torch_npu.py").write_text(source)
            monkeypatch.syspath_prepend(tmp_path)
        else:
            monkeypatch.setitem(sys.modules, "torch_npu", None)
            monkeypatch.setenv("TILE_FWK_DEVICE_ID", "0")

    yield install
    npu.backend.cache_clear()
    sys.modules.pop("torch_npu", None)


@pytest.mark.parametrize("name", ["run", "verify", "bench", "tune"])
@pytest.mark.parametrize(("source", "cause"), [(BROKEN, "libhccl.so"), (NO_DEVICE, "no device"), ("", "not load")])
def test_every_command_fails_with_the_cause(with_torch_npu, command, name, source, cause):
    with_torch_npu(source)
    done = command(name)
    assert done.status == 1 and cause in done.err and "--soc" in done.err


def test_soc_still_asks_for_the_cpu_tools(with_torch_npu, command):
    with_torch_npu(BROKEN)
    assert command("tune", "--show", "--soc", 910, "--tokens", 1).status == 0


def test_device_tests_fail_too_and_take_turns(tmp_path):
    """Each import of this torch_npu stands for a process that has the NPU open."""
    turn = tmp_path / "turn"
    (tmp_path / "torch_npu.py").write_text(
        f"import os, time\nos.mkdir({str(turn)!r})\ntime.sleep(2)\nos.rmdir({str(turn)!r})\n{BROKEN}"
    )
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    tests = Path(__file__).with_name("test_gate.py")
    command = [sys.executable, "-m", "pytest", tests, "-m", "soc", "-n", "2", "-q"]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 1 and "2 failed" in done.stdout
    assert "libhccl.so" in done.stdout and "File exists" not in done.stdout
