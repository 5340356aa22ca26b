"""What every command must do: start quickly, refuse early, and leave nothing running."""

import subprocess
import sys

import pytest

from pypto_moe.interfaces.runtime.cpu import pool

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
