import os
import subprocess
import sys

import pytest

from pypto_moe.interfaces.cpu import toolchain
from pypto_moe.interfaces.runtime import environment
from pypto_moe.kernels import releases
from pypto_moe.kernels.releases import Release
from pypto_moe.tools.doctor import findings as doctor


def test_a_torch_npu_that_cannot_load(tmp_path):
    """Its entry point makes `import torch` fail too."""
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so: cannot open shared object file')")
    (info := tmp_path / "torch_npu-2.1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: torch_npu\nVersion: 2.1.0\n")
    (info / "entry_points.txt").write_text("[torch.backends]\ntorch_npu = torch_npu:_autoload\n")
    variables = os.environ | {"PYTHONPATH": str(tmp_path), "TORCH_DEVICE_BACKEND_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pypto_moe.tools.cli", "doctor"]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr == ""
    for text in ("cannot load: ImportError: libhccl.so", "set_env.sh", "does not match torch", "ok  pypto        0.2"):
        assert text in done.stdout


def test_a_corrupt_table_and_an_unusable_cache(user_table, monkeypatch):
    assert not any(finding.remedy for finding in doctor._files())
    user_table.write_text("{")
    doctor.tilings.reload()
    monkeypatch.setenv("PYPTO_MOE_CACHE", str(user_table / "cache"))
    cache, table = doctor._files()
    assert "PYPTO_MOE_CACHE" in cache.remedy and str(user_table) in table.remedy


def test_a_damaged_interpreter_library_is_not_called_built(tmp_path, monkeypatch):
    monkeypatch.setenv("PYPTO_MOE_CACHE", str(tmp_path))
    monkeypatch.setattr(toolchain, "_build_library", lambda folder: (folder / toolchain.LIBRARY).write_text("code"))
    assert "builds on first use" in next(doctor._files()).state
    library = toolchain.interpreter_library()
    assert "library built" in next(doctor._files()).state
    library.write_text("")
    assert "damaged" in next(doctor._files()).state


@pytest.fixture
def install_cann(tmp_path, monkeypatch):
    def install(version):
        (tmp_path / "toolkit").mkdir(exist_ok=True)
        (tmp_path / "toolkit/version.info").write_text(f"Version={version}\n")
        monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
        return tmp_path

    monkeypatch.delenv("PTO_TILE_LIB_CODE_PATH", raising=False)
    return install


@pytest.mark.parametrize(
    ("cann", "found", "remedy"),
    [
        ("8.5.0", Release.WHEEL, ""),
        ("9.1.0", Release.CANN_9_1, ""),
        ("9.2.0-beta.2", Release.CANN_9_2, ""),
        ("9.2.0", Release.UNTRIED, ""),
        ("9.10.0", Release.UNTRIED, ""),
        ("9.1.0", Release.WHEEL, doctor.USE_CANNS_PYPTO),
        ("9.2.1", Release.CANN_9_1, doctor.USE_CANNS_PYPTO),
        ("9.1.0", Release.CANN_9_2, doctor.USE_CANNS_PYPTO),
        ("9.1.0", Release.UNTRIED, doctor.USE_CANNS_PYPTO),
        ("8.3.RC1.alpha002", Release.CANN_9_1, doctor.USE_PIPS_PYPTO),
    ],
)
def test_a_pypto_that_does_not_match_its_cann(install_cann, monkeypatch, cann, found, remedy):
    install_cann(cann)
    monkeypatch.setattr(releases, "installed", lambda: found)
    finding = doctor._pypto("0.2.1")
    assert finding.remedy == remedy and ("untried" in finding.state) == (found is Release.UNTRIED and not remedy)


@pytest.mark.parametrize(
    ("driver", "cann", "soc", "is_too_old"),
    [
        ("25.2.0", "9.1.0", "910", True),
        ("24.1.rc2", "9.2.1", "910", True),
        ("25.5.0", "9.1.0", "910", False),
        ("25.10.0", "9.1.0", "910", False),
        ("25.2.0", "8.5.0", "910", False),
        ("25.2.0", "9.1.0", "950", False),
        (None, "9.1.0", "910", False),
    ],
)
def test_the_driver(install_cann, monkeypatch, driver, cann, soc, is_too_old):
    monkeypatch.setattr(environment, "DRIVER_INFO", install_cann(cann) / "driver.info")
    if driver:
        environment.DRIVER_INFO.write_text(f"Version={driver}\nascendhal_version=7.35.23\n")
    finding = doctor._driver(soc)
    assert (driver or "unknown") in finding.state and ("25.5 or later" in finding.remedy) == is_too_old


def test_the_aarch64_compiler_and_the_headers(install_cann, monkeypatch):
    def wrong():
        return [finding.subject for finding in doctor._device_toolchain() if finding.remedy]

    home = install_cann("9.1.0")
    monkeypatch.setenv("PATH", str(home / "bin"))
    tools = ["make", "bisheng", "ld.lld", "objcopy"]
    assert wrong() == ["aarch64 g++", *tools, "pto headers"]
    for name in (doctor.AARCH64_COMPILER, "include/pto/pto-inst.hpp", *(f"bin/{tool}" for tool in tools)):
        (path := home / name).parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o755)
    assert wrong() == []
    monkeypatch.setenv("PTO_TILE_LIB_CODE_PATH", str(home / "elsewhere"))
    assert wrong() == ["pto headers"]


@pytest.mark.parametrize(
    ("mode", "remedy"), [("interpreter", ""), ("emulator", "PTO_TILE_LIB_CODE_PATH"), ("emulate", "PYPTO_MOE_CPU")]
)
def test_the_emulators_needs_count_only_if_it_is_chosen(install_cann, monkeypatch, mode, remedy):
    install_cann("9.1.0")
    monkeypatch.setenv("PYPTO_MOE_CPU", mode)
    findings = list(doctor._emulator())
    remedies = "".join(finding.remedy for finding in findings)
    assert remedy in remedies and bool(remedies) == bool(remedy)
    assert "needs the pto headers" in findings[-1].state + findings[-1].remedy


TWO_NPUS = """
from types import SimpleNamespace
chosen = []
npu = SimpleNamespace(
    is_available=lambda: True,
    set_device=lambda index: chosen.append(range(2)[index]),
    current_device=lambda: chosen[-1],
    get_soc_version=lambda: (220, 260)[chosen[-1]],
    get_device_properties=lambda index: SimpleNamespace(cube_core_num=24),
)
"""


def test_the_named_npu_and_the_task_queue(tmp_path, monkeypatch):
    (tmp_path / "torch_npu.py").write_text(TWO_NPUS + "import torch; torch.utils.rename_privateuse1_backend('npu')")
    monkeypatch.setattr(doctor, "installed", lambda name: "2.10.0")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("TASK_QUEUE_ENABLE", "2")
    found = {finding.subject: finding for finding in doctor._npu(1)}
    assert found["SoC"].state == "950" and "TASK_QUEUE_ENABLE=2" in found["graphs"].remedy
