"""What is installed, and how to mend what is wrong. Works where `import torch` fails."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from packaging.version import Version

from pypto_moe.interfaces.cpu.emulator import requirements
from pypto_moe.interfaces.runtime import files, tilings
from pypto_moe.interfaces.runtime.environment import (
    DEVICE_TOOLS,
    DRIVER_INFO,
    cann,
    driver,
    installed,
    release,
    why_no_graphs,
)
from pypto_moe.interfaces.runtime.files import user_table_path
from pypto_moe.kernels import releases
from pypto_moe.kernels.chips import ASCEND_910, ASCEND_950
from pypto_moe.kernels.releases import Release
from pypto_moe.kernels.tiling.problem import Problem

SET_UP_CANN = "Install CANN and run `source /usr/local/Ascend/ascend-toolkit/set_env.sh`."
BUILD_CANNS_PYPTO = "CANN's PyPTO builds itself on first import. Install cmake, python3-dev and 'pybind11>=2.13.6'."
USE_CANNS_PYPTO = "Run `pip uninstall pypto`, and install CANN's PyPTO package into this Python or onto PYTHONPATH."
USE_PIPS_PYPTO = "Run `pip install pypto==0.2.0`, or install the CANN that this PyPTO came with."

CANN_WITH_PYPTO = Version("9.1")  # the first that brings its own
FIRST_CANN = {Release.CANN_9_1: CANN_WITH_PYPTO, Release.CANN_9_2: Version("9.2")}
OLDEST_DRIVER = Version("25.5")  # for those, on a 910
AARCH64_COMPILER = "toolkit/toolchain/hcc/bin/aarch64-target-linux-gnu-g++"


class Finding(NamedTuple):
    subject: str
    state: str
    remedy: str = ""  # set only if something is wrong
    is_absent: bool = False  # and not needed


def _probe(code: str) -> tuple[bool, str]:
    """Run Python code in a process of its own, since a broken library can crash on import."""
    with tempfile.TemporaryDirectory() as folder:
        litter = dict.fromkeys(("TILE_FWK_OUTPUT_DIR", "ASCEND_PROCESS_LOG_PATH", "PYPTO_HOME"), folder)
        environment = {**os.environ, **litter, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=folder, env=environment)
    lines = (done.stderr if done.returncode else done.stdout).strip().splitlines()
    return done.returncode == 0, lines[-1] if lines else f"exit status {done.returncode}"


def _has_own_pypto() -> bool:
    version = release(cann())
    return version is not None and version >= CANN_WITH_PYPTO


def _driver(soc: str) -> Finding:
    if (version := driver()) is None:
        return Finding("driver", f"unknown version: {DRIVER_INFO} names none", is_absent=True)
    number = release(version)
    is_too_old = number is not None and number < OLDEST_DRIVER and soc != ASCEND_950.name and _has_own_pypto()
    remedy = f"The PyPTO of CANN {cann()} launches nothing on it. Install driver {OLDEST_DRIVER} or later."
    return Finding("driver", version, remedy if is_too_old else "")


def _device_toolchain() -> Iterator[Finding]:
    """What PyPTO needs to compile for a chip, besides CANN's own compiler."""
    if cann() is None:
        return
    compiler = Path(os.environ["ASCEND_HOME_PATH"], AARCH64_COMPILER)
    if shutil.which(compiler):
        yield Finding("aarch64 g++", str(compiler))
    else:
        remedy = "Install the whole CANN toolkit. Without it, PyPTO only warns, and its kernels fail on the chip."
        yield Finding("aarch64 g++", f"none at {compiler}", remedy)
    for tool, origin in DEVICE_TOOLS.items():
        path = shutil.which(tool)
        remedy = SET_UP_CANN if origin == "CANN" else f"Install {origin}."
        yield Finding(tool, path or "not on PATH", "" if path else f"PyPTO runs it by name. {remedy}")
    if folder := requirements.header_folder():
        yield Finding("pto headers", str(folder))
    else:
        variable = "PTO_TILE_LIB_CODE_PATH" if os.environ.get("PTO_TILE_LIB_CODE_PATH") else "ASCEND_HOME_PATH"
        remedy = "Install CANN's pto-isa package, or set PTO_TILE_LIB_CODE_PATH to a folder with include/pto."
        yield Finding("pto headers", f"none under {variable}={os.environ[variable]}", remedy)


def _npu(index: int | None) -> Iterator[Finding]:
    version, torch_version = installed("torch_npu"), installed("torch") or ""
    if version is None:
        asker = "--device" if index is not None else os.environ.get("TILE_FWK_DEVICE_ID") and "TILE_FWK_DEVICE_ID"
        remedy = f"{asker} asks for an NPU. Install the torch_npu of your torch version, or leave it out."
        state = "not installed; for an NPU, install the torch_npu of your torch version"
        yield Finding("torch_npu", state, remedy if asker else "", is_absent=True)
        yield Finding("CANN", cann() or "not set up", is_absent=not cann())
        yield Finding("SoC", "none; kernels run on the CPU", is_absent=True)
        return
    loads, message = _probe("import torch, torch_npu")
    if release(version) != release(torch_version):
        yield Finding(
            "torch_npu", f"{version} does not match torch {torch_version}", "Install the same release of both."
        )
    elif loads:
        yield Finding("torch_npu", version)
    if not loads:
        remedy = f"{SET_UP_CANN} With no NPU, `pip uninstall torch_npu`: it breaks `import torch`."
        yield Finding("torch_npu", f"{version} is installed but cannot load: {message}", remedy)
    yield Finding("CANN", cann() or "not set up", "" if cann() else SET_UP_CANN)
    probe = "from pypto_moe.interfaces.runtime import npu; cause = npu.why_unreachable(); assert not cause, cause; "
    probe += f"from pypto_moe.tools.workloads import device; device.find({index}); "
    found, soc = _probe(probe + "print(npu.chip())") if loads else (False, "unknown")
    remedy = "Check the driver with `npu-smi info`." if loads and not found else ""
    yield Finding("SoC", soc.removeprefix("AssertionError: "), remedy, is_absent=not found)
    yield _driver(soc)
    if cause := why_no_graphs():
        yield Finding("graphs", "cannot be captured", cause)


def _pypto(version: str) -> Finding:
    """A PyPTO generates code for the headers and the runtime of its own CANN."""
    found, number = releases.installed(), release(cann())
    state = version if found is Release.WHEEL else f"{version} ({found})"
    if found is Release.UNTRIED:
        state += ": untried. NPU launches go ahead; check them with `pypto-moe run`"
    if number is None:
        return Finding("pypto", state)
    wanted = max((kind for kind, first in FIRST_CANN.items() if number >= first), default=Release.WHEEL)
    if min(found, Release.CANN_9_2) is wanted:
        return Finding("pypto", state)
    remedy = USE_CANNS_PYPTO if _has_own_pypto() else USE_PIPS_PYPTO
    return Finding("pypto", f"{version} ({found}) is not the PyPTO of CANN {cann()}", remedy)


def _libraries() -> Iterator[Finding]:
    remedies = {
        "torch": "pip install 'torch>=2.7'",
        "pypto": BUILD_CANNS_PYPTO if _has_own_pypto() else "pip install pypto==0.2.0, with Python 3.10 to 3.12",
    }
    for name, remedy in remedies.items():
        loads, message = _probe(f"import {name}")
        state = installed(name) or "unknown version"
        if not loads:
            yield Finding(name, f"cannot load: {message}", remedy)
        else:
            yield _pypto(state) if name == "pypto" else Finding(name, state)


def _cpu_tools() -> Iterator[Finding]:
    prelude = "from pypto_moe.interfaces.cpu import toolchain; "
    found, message = _probe(prelude + "print(*toolchain.compiler())")
    if not found:
        yield Finding("compiler", "none", message.partition(": ")[2])
    elif not shutil.which("g++"):
        yield Finding("compiler", f"{message}, but no g++", "PyPTO's compiler runs g++ by name: apt install g++")
    else:
        yield Finding("compiler", shutil.which(message.split()[0]) or message)


def _emulator() -> Iterator[Finding]:
    _, runner = _probe("from pypto_moe.interfaces.cpu import host; print(host.runner())")
    if "PYPTO_MOE_CPU" in runner:  # any other failure is torch's, which has a line of its own
        yield Finding("CPU runs", "unusable", runner.partition(": ")[2])
    is_chosen = runner == "emulator"
    if (missing := requirements.missing()) is None:
        yield Finding("emulator", "in use" if is_chosen else "ready; PYPTO_MOE_CPU=emulator turns it on")
    elif is_chosen:
        yield Finding("emulator", "cannot run, though PYPTO_MOE_CPU asks for it", missing)
    else:
        yield Finding("emulator", f"optional, and not ready. {missing}", is_absent=True)


def _interpreter_library() -> str:
    builds = files.cache_path().glob(f"interpreter-pypto{installed('pypto')}-torch{installed('torch')}*")
    states = [files.is_whole(build) for build in builds if build.is_dir()]
    if not states:
        return "builds on first use"
    return "built" if any(states) else "damaged or outdated, and is rebuilt on next use"


def _files() -> Iterator[Finding]:
    try:
        files.probe(files.cache_dir())
        yield Finding("cache", f"{files.cache_path()} (interpreter library {_interpreter_library()})")
    except OSError as error:
        yield Finding("cache", f"cannot write to {files.cache_path()} ({error.strerror})", files.MEND_CACHE)
    try:
        tilings.choose(ASCEND_910, Problem("select_experts", 1, experts=8))
        yield Finding("tuning table", str(user_table_path()) if user_table_path().exists() else "shipped only")
    except ValueError as error:
        yield Finding("tuning table", "unusable", str(error))


def findings(index: int | None = None) -> Iterator[Finding]:
    """`index` names the NPU to probe."""
    for part in (_libraries(), _npu(index), _device_toolchain(), _cpu_tools(), _emulator(), _files()):
        yield from part
