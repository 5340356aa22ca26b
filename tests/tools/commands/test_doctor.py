import os
import subprocess
import sys

from pypto_moe.tools.commands import doctor


def test_a_torch_npu_that_cannot_load(tmp_path):
    """Its entry point makes `import torch` fail too."""
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so: cannot open shared object file')")
    (info := tmp_path / "torch_npu-2.1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: torch_npu\nVersion: 2.1.0\n")
    (info / "entry_points.txt").write_text("[torch.backends]\ntorch_npu = torch_npu:_autoload\n")
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "TORCH_DEVICE_BACKEND_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pypto_moe.tools.cli", "doctor"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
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


def test_the_wheel_that_hides_canns_own_pypto(monkeypatch):
    monkeypatch.setattr(doctor, "_probe", lambda code: (True, ""))
    for cann, remedy in (("8.5.0", ""), ("9.1.0", doctor.USE_CANNS_PYPTO)):
        monkeypatch.setattr(doctor, "cann", lambda version=cann: version)
        assert [finding.remedy for finding in doctor._libraries()] == ["", remedy]
