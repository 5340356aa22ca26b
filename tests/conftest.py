"""A test that takes the `device` fixture runs in the interpreter and, in the sweep, on the NPU."""

import os
import sys
from types import SimpleNamespace

os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")

import pytest
import torch

from pypto_moe.interfaces.cpu.emulator import requirements
from pypto_moe.interfaces.runtime import npu, tilings
from pypto_moe.kernels import releases
from pypto_moe.kernels.releases import Release
from pypto_moe.tools import cli
from support import stand_in

collect_ignore = ["vllm"]  # these need an environment of their own: see .ci/vllm

pytest_plugins = ["support.device_tests", "support.npu_path", "support.quick"]

ON_NPU = [pytest.mark.soc("910", "950"), pytest.mark.sweep]  # the short list is test_chip.py and the golden tests


def pytest_addoption(parser):
    parser.addoption("--require-emulator", action="store_true", help="fail the emulator's tests where it cannot run")


def pytest_runtest_setup(item):
    if item.get_closest_marker("emulator") and (reason := requirements.missing()):
        (pytest.fail if item.config.getoption("--require-emulator") else pytest.skip)(reason)
    if (marker := item.get_closest_marker("cycles_of")) and releases.installed() not in marker.args:
        pytest.skip(f"these cycles are those of PyPTO {' and '.join(map(str, marker.args))}")
    needs_cpu_tools = not (item.get_closest_marker("soc") or item.get_closest_marker("any_pypto"))
    if needs_cpu_tools and releases.installed() is Release.UNTRIED:
        pytest.skip(f"the CPU tools are untried on this PyPTO, which is {Release.UNTRIED}")


@pytest.fixture(autouse=True)
def user_table(tmp_path, monkeypatch):
    """The path of the user's tuning table, which starts out absent."""
    path = tmp_path / "tilings.json"
    monkeypatch.setenv("PYPTO_MOE_TABLE", str(path))
    tilings.reload()
    torch.manual_seed(0)
    return path


@pytest.fixture(params=["cpu", pytest.param("npu", marks=ON_NPU)])
def device(request):
    return torch.device("cpu") if request.param == "cpu" else request.getfixturevalue("chip_device")


@pytest.fixture
def torch_npu(request, monkeypatch):
    """The real torch_npu in a test that is marked `soc`, and a stand-in in any other."""
    module = npu.backend() if request.node.get_closest_marker("soc") else stand_in.TorchNpu()
    monkeypatch.setattr(npu, "backend", lambda: module)
    npu.chip.cache_clear()
    yield module
    npu.chip.cache_clear()


@pytest.fixture(params=["stand-in", pytest.param("npu", marks=ON_NPU)])
def npu_device(request):
    """A device with torch_npu's ops and graphs: the NPU, or the CPU with the stand-in."""
    if request.param == "npu":
        return request.getfixturevalue("chip_device")
    request.getfixturevalue("torch_npu")
    return torch.device("cpu")


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `pypto-moe` in this process, as on a machine without an NPU."""
    monkeypatch.setattr(npu, "is_expected", lambda: False)

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["pypto-moe", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=stop.value.code, out=out, err=err)

    return run
