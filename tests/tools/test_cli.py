"""What every command must do: start quickly, refuse early, and leave nothing running."""

import contextlib
import signal
import subprocess
import sys
import time

import psutil
import pytest

from pypto_moe.interfaces.cpu import pool, toolchain
from pypto_moe.interfaces.runtime import files

HELP = """
import sys
from pypto_moe.tools import cli
for command in ([], ["run"], ["verify"], ["bench"], ["tune"], ["doctor"]):
    assert cli.build_app()([*command, "--help"], standalone_mode=False) == 0
sys.exit(" ".join({"torch", "numpy", "matplotlib", "pypto"} & set(sys.modules)) or 0)
"""


@pytest.mark.any_pypto
def test_help_loads_nothing_heavy():
    done = subprocess.run([sys.executable, "-c", HELP], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "") and "--budget" in done.stdout


@pytest.mark.any_pypto
@pytest.mark.parametrize("folder", ["/proc", "/proc/new/folder"])
@pytest.mark.parametrize("flag", ["bench --report", "bench --plot", "bench --trace", "verify --report", "tune --table"])
def test_a_file_that_cannot_be_written_is_refused_before_the_work(command, monkeypatch, flag, folder):
    monkeypatch.setattr(pool, "call", lambda *_, **__: pytest.fail("the work began"))
    done = command(*flag.split(), f"{folder}/out.png", "--op", "select_experts", "--tokens", 1)
    assert done.status == 2 and f"cannot write the file {folder}/out.png" in done.err


@pytest.mark.any_pypto
@pytest.mark.parametrize("op", ["fused_experts", "grouped_matmul_finalize_routing", "select_experts", "moe_fusion"])
def test_fewer_experts_than_a_token_gets(command, op):
    done = command("tune", "--show", "--op", op, "--experts", 4)
    assert done.status == 2 and "only 4. Give --experts 8 or more" in done.err


@pytest.mark.any_pypto
def test_the_gate_takes_any_number_of_experts(command):
    assert "gate H=5120 E=4 " in command("tune", "--show", "--op", "gate", "--experts", 4).out


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_command_that_is_ended_takes_its_workers_along(tmp_path, monkeypatch, small, ending):
    overrides = toolchain.overrides().parent
    (tmp_path / overrides.name).symlink_to(overrides)
    monkeypatch.setenv("PYPTO_MOE_CACHE", str(tmp_path))
    stuck = tmp_path / "g++"  # PyPTO runs it by name, in the middle of a job
    stuck.write_text(f"#!/bin/sh\ntouch {tmp_path}/began\nsleep 300\n")
    stuck.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    options = *small, "--op", "select_experts", "--tokens", "1", "--soc", "910"
    bench = psutil.Popen([sys.executable, "-m", "pypto_moe.tools.cli", "bench", *options])
    while not (tmp_path / "began").exists():
        assert bench.poll() is None
        time.sleep(0.05)
    descendants = bench.children(recursive=True)
    bench.send_signal(ending)
    assert bench.wait() == -ending and len(descendants) >= 3
    for _ in range(600):
        if not (left := list(filter(is_running, descendants))):
            break
        time.sleep(0.05)
    for process in left:
        process.kill()
    assert left == [] and list(files.cache_path().glob("worker-*")) == []


@pytest.mark.parametrize("soc", ["910", "950"])
@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("run", "matches the reference"),
        ("verify", "1 variants passed"),
        ("bench", "modelled"),
        ("tune --trials 2", "now"),
    ],
)
def test_each_command_works_on_this_pypto(command, small, soc, words, said):
    done = command(*words.split(), *small, "--op", "select_experts", "--tokens", 16, "--soc", soc)
    assert done.status == 0 and said in done.out, done.out + done.err


def test_doctor_works_on_this_pypto(command):
    done = command("doctor")
    assert done.status == 0 and "ok  pypto " in done.out
