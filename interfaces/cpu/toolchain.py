"""What PyPTO's CPU tools need that the wheel lacks. Each piece is made once and cached."""

import hashlib
import importlib.metadata
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from pypto_moe.interfaces.cpu import dialects
from pypto_moe.interfaces.runtime.cache import cached
from pypto_moe.interfaces.runtime.files import cache_dir
from pypto_moe.interfaces.runtime.launch import KernelError
from pypto_moe.kernels import releases
from pypto_moe.kernels.chips import Chip
from pypto_moe.kernels.releases import Release

LIBRARY = "libtile_fwk_calculator.so"
# PyPTO 9.2's interpreter fails on these two lines of `quant_mx`. They fill unread scratch, in a wrong shape.
FAULTY_COPIES = re.compile(rb"(?m)^ *(tmax|tscaling)\.second\.copy_\(.*;$")


def pypto_version() -> str:
    return importlib.metadata.version("pypto")


def digest(*parts: object) -> str:
    """A name in the cache for what is made from these."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def pypto_build() -> str:
    """Tells installations apart, which a version cannot: every PyPTO inside CANN has the same."""
    libraries = [(path.name, path.stat()) for path in sorted(releases.folder().glob("lib/*.so"))]
    return digest(pypto_version(), [(name, status.st_size, status.st_mtime_ns) for name, status in libraries])


def compiler() -> list[str]:
    named = shlex.split(os.environ.get("CXX", ""))
    for command in [named] if named else [["g++"], ["c++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    missing = f"CXX names {named[0]}, which was not found" if named else "none was found"
    raise KernelError(f"PyPTO's CPU tools need a C++ compiler, and {missing}. Install g++ (apt install g++).")


def run_compiler(command: list[str], folder: Path | None = None, source: str = "") -> subprocess.CompletedProcess[str]:
    """Its temporary files go to the cache and its messages are not translated, so that a full disk is recognised."""
    environment = {**os.environ, "TMPDIR": str(cache_dir()), "LC_ALL": "C"}
    return subprocess.run(
        command, cwd=folder, env=environment, input=source, capture_output=True, text=True, errors="replace"
    )


def _compile(command: list[str], folder: Path, what: str = "PyPTO's interpreter library") -> None:
    done = run_compiler(command, folder)
    if done.returncode:
        raise KernelError(f"{command[0]} could not build {what}:\n{done.stderr[-2000:]}")


def _interpreter_sources() -> list[Path]:
    return sorted((releases.folder() / "lib" / dialects.installed().calculator).glob("*.cpp"))


def _mended(source: Path) -> bytes:
    text = source.read_bytes()
    return FAULTY_COPIES.sub(b"", text) if releases.installed() is Release.CANN_9_2 else text


def _build_library(folder: Path) -> None:
    cxx, torch_dir, lib = compiler(), Path(torch.__file__).parent, releases.folder() / "lib"
    layout = dialects.installed()
    print("pypto-moe: building PyPTO's interpreter library (once, about a minute)", file=sys.stderr, flush=True)
    # PyPTO's own build needs CMake and forces C++17, which torch 2.14 rejects.
    flags = ["-std=c++20", "-O1", "-fPIC", "-w", "-D__DEVICE__"]
    flags.append(f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}")
    headers = torch_dir / "include"
    if not (headers / "torch").is_dir():  # conda keeps them with its other packages'
        headers = Path(sys.base_prefix, "include")
    for include in (headers, headers / "torch/csrc/api/include", *(lib / name for name in layout.calculator_includes)):
        flags += ["-isystem", str(include)]
    flags += ["-iquote", str(lib / layout.calculator)]
    sources = [folder / source.name for source in _interpreter_sources()]
    for copy, source in zip(sources, _interpreter_sources(), strict=True):
        copy.write_bytes(_mended(source))
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda source: _compile([*cxx, *flags, "-c", str(source)], folder), sources))
    objects = [f"{source.stem}.o" for source in sources]
    # No run path: the worker has loaded these libraries already, wherever its environment keeps them.
    libraries = [f"-L{torch_dir / 'lib'}", f"-L{lib}", "-Wl,--no-as-needed", "-ltorch_cpu", "-lc10", "-lc_sec"]
    _compile([*cxx, "-shared", *objects, "-o", LIBRARY, *libraries], folder)
    for source in sources:
        source.unlink()
        source.with_suffix(".o").unlink()


def interpreter_library() -> Path:
    sources = list(map(_mended, _interpreter_sources()))
    tag = digest(sources, torch.version.git_version, torch.compiled_with_cxx11_abi(), os.uname().machine)
    return cached(f"interpreter-pypto{pypto_version()}-torch{torch.__version__}-{tag}", _build_library) / LIBRARY


def overrides() -> Path:
    """A library that a worker loads before PyPTO, so that its functions replace PyPTO's."""
    names = ["only_result_dumps", *(["one_control_thread"] if releases.installed() is Release.WHEEL else [])]
    sources = [Path(__file__).with_name("overrides") / f"{name}.cpp" for name in names]

    def build(folder: Path) -> None:
        command = [*compiler(), "-shared", "-fPIC", *map(str, sources), "-o", "overrides.so", "-ldl"]
        _compile(command, folder, "our overrides of PyPTO's functions")

    tag = digest([path.read_bytes() for path in sources], os.uname().machine)
    return cached(f"overrides-{tag}", build) / "overrides.so"


def _copy_as_950(folder: Path) -> None:
    configs = shutil.copytree(releases.folder(), folder / "pypto") / "lib/configs"
    settings = json.loads((configs / "tile_fwk_config.json").read_text())
    dialects.installed().describe_950(configs, settings["global"])
    (configs / "tile_fwk_config.json").write_text(json.dumps(settings))


def pypto_for_950() -> Path:
    """A folder to import PyPTO from, with a private copy that describes a 950. As installed, it describes a 910B."""
    return cached(f"pypto-{pypto_build()}-950-{sys.implementation.cache_tag}", _copy_as_950)


def settings_for(chip: Chip) -> str:
    """PyPTO's settings, with this chip in its cost model. Left alone, that has 24 cube cores for any chip."""
    package = pypto_for_950() / "pypto" if chip.is_950 else releases.folder()
    settings = json.loads((package / "lib/configs/tile_fwk_config.json").read_text())
    each = next(count for count in (4, 3, 2, 1) if chip.cube_cores % count == 0)  # its schedulers share cores evenly
    model = {
        "deviceArch": "A5" if chip.is_950 else "A2A3",
        "aicpuMachineNumber": chip.cube_cores // each,
        "cubeMachineNumberPerAICPU": each,
        "vecMachineNumberPerAICPU": 2 * each,
        "coreMachineNumberPerAICPU": 3 * each,
    }
    simulation = settings["global"]["simulation"]
    others = [text for text in simulation["args"] if "deviceArch" not in text]
    simulation["args"] = others + [f"Model.{name}={value}" for name, value in model.items()]
    return json.dumps(settings)
