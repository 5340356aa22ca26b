"""`pypto-moe doctor`."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

import typer
from rich.console import Console

from pypto_moe.interfaces import tilings
from pypto_moe.interfaces.runtime.files import cache_dir, user_table_path
from pypto_moe.kernels.tiling.problem import Problem
from pypto_moe.tools.environment import cann, installed

SET_UP_CANN = "Install CANN and run `source /usr/local/Ascend/ascend-toolkit/set_env.sh`."
BUILD_CANNS_PYPTO = "CANN's PyPTO builds itself on first import. Install cmake, python3-dev and 'pybind11>=2.13.6'."
USE_CANNS_PYPTO = "Run `pip uninstall pypto`, and install CANN's PyPTO package into this Python or onto PYTHONPATH."


class Finding(NamedTuple):
    subject: str
    state: str
    remedy: str = ""  # set only if something is wrong


def _probe(code: str) -> tuple[bool, str]:
    """Run Python code in a process of its own, since a broken library can crash on import."""
    with tempfile.TemporaryDirectory() as folder:
        litter = dict.fromkeys(("TILE_FWK_OUTPUT_DIR", "ASCEND_PROCESS_LOG_PATH", "PYPTO_HOME"), folder)
        environment = {**os.environ, **litter, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=folder, env=environment)
    lines = (done.stderr if done.returncode else done.stdout).strip().splitlines()
    return done.returncode == 0, lines[-1] if lines else f"exit status {done.returncode}"


def _npu() -> Iterator[Finding]:
    version, torch_version = installed("torch_npu"), installed("torch") or ""
    if version is None:
        yield Finding("torch_npu", "not installed; for an NPU, install the torch_npu of your torch version")
        yield Finding("CANN", cann() or "not set up")
        yield Finding("SoC", "none; kernels run in PyPTO's interpreter")
        return
    loads, message = _probe("import torch, torch_npu")
    if version.split(".")[:2] != torch_version.split(".")[:2]:
        yield Finding(
            "torch_npu", f"{version} does not match torch {torch_version}", "Install the same release of both."
        )
    elif loads:
        yield Finding("torch_npu", version)
    if not loads:
        remedy = f"{SET_UP_CANN} With no NPU, `pip uninstall torch_npu`: it breaks `import torch`."
        yield Finding("torch_npu", f"{version} is installed but cannot load: {message}", remedy)
    yield Finding("CANN", cann() or "not set up", "" if cann() else SET_UP_CANN)
    found, soc = (
        _probe("from pypto_moe.interfaces.runtime import npu; print(npu.soc())") if loads else (False, "unknown")
    )
    yield Finding("SoC", soc, "Check the driver with `npu-smi info`." if loads and not found else "")


def _libraries() -> Iterator[Finding]:
    has_own_pypto = [int(number) for number in re.findall(r"\d+", cann() or "")[:2]] >= [9, 1]
    remedies = {
        "torch": "pip install 'torch>=2.7'",
        "pypto": BUILD_CANNS_PYPTO if has_own_pypto else "pip install 'pypto>=0.2,<0.3'",
    }
    for name, remedy in remedies.items():
        loads, message = _probe(f"import {name}")
        state = installed(name) or "unknown version"
        if not loads:
            yield Finding(name, f"cannot load: {message}", remedy)
        elif (name, state) == ("pypto", "0.2.0") and has_own_pypto:
            yield Finding(name, f"0.2.0 hides the PyPTO of CANN {cann()}", USE_CANNS_PYPTO)
        else:
            yield Finding(name, state)


def _cpu_tools() -> Iterator[Finding]:
    prelude = "from pypto_moe.interfaces.runtime import toolchain; "
    supported, message = _probe(prelude + "toolchain.require_supported_pypto()")
    yield Finding("CPU tools", "supported" if supported else message.partition(": ")[2])
    found, message = _probe(prelude + "print(*toolchain.compiler())")
    if not found:
        yield Finding("compiler", "none", message.partition(": ")[2])
    elif not shutil.which("g++"):
        yield Finding("compiler", f"{message}, but no g++", "PyPTO's compiler runs g++ by name: apt install g++")
    else:
        yield Finding("compiler", shutil.which(message.split()[0]) or message)


def _files() -> Iterator[Finding]:
    try:
        with tempfile.TemporaryFile(dir=cache_dir()):
            built = any(cache_dir().glob("interpreter-*/*.so"))
        yield Finding("cache", f"{cache_dir()} (interpreter library {'built' if built else 'builds on first use'})")
    except OSError as error:
        yield Finding("cache", str(error), "Set PYPTO_MOE_CACHE to a folder that you can write.")
    try:
        tilings.choose("910", Problem("select_experts", 1, experts=8))
        yield Finding("tuning table", str(user_table_path()) if user_table_path().exists() else "shipped only")
    except ValueError as error:
        yield Finding("tuning table", "unusable", str(error))


def doctor() -> None:
    """Report what is installed, and how to mend what is wrong."""
    console, healthy = Console(highlight=False, markup=False, soft_wrap=True), True
    for part in (_libraries, _npu, _cpu_tools, _files):
        for subject, state, remedy in part():
            console.print(f"{'FIX' if remedy else 'ok':4}{subject:13}{state}", style="red" if remedy else None)
            if remedy:
                console.print(f"{'':17}{remedy}")
                healthy = False
    if not healthy:
        raise typer.Exit(1)
