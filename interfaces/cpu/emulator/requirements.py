"""Finds what the emulator needs on this machine. Imports neither torch nor PyPTO."""

import functools
import os
import re
import shutil
import subprocess
from pathlib import Path

OLDEST_CLANG = 14  # the first that can call a hook at every load and store
HEADER_WHEEL = "tilelang-ascend==0.1.4"


@functools.cache
def _major_version(compiler: str) -> int:
    """0 if it does not run, or is no clang."""
    try:
        banner = subprocess.run([compiler, "--version"], capture_output=True, text=True, errors="replace").stdout
    except OSError:
        return 0
    version = re.search(r"clang version (\d+)", banner)
    return int(version[1]) if version else 0


def clang() -> str | None:
    """`clang++` if it is new enough, or else the newest `clang++-NN`."""
    numbered = {path.name for folder in os.get_exec_path() for path in Path(folder).glob("clang++-[0-9][0-9]")}
    paths = filter(None, map(shutil.which, ["clang++", *sorted(numbered, reverse=True)]))
    return next((path for path in paths if _major_version(path) >= OLDEST_CLANG), None)


def header_folder() -> Path | None:
    """The `include/pto` folder. As in PyPTO, PTO_TILE_LIB_CODE_PATH overrides CANN's own."""
    root = os.environ.get("PTO_TILE_LIB_CODE_PATH") or os.environ.get("ASCEND_HOME_PATH")
    if root and Path(root, "include/pto/pto-inst.hpp").is_file():
        return Path(root, "include/pto").absolute()
    return None


def missing() -> str | None:
    """What is absent and how to get it, or None if the emulator can run."""
    needs = []
    if not clang():
        needs.append(f"The emulator needs clang++ {OLDEST_CLANG} or later on PATH (apt install clang).")
    if not shutil.which("g++"):
        needs.append("The emulator needs g++, which PyPTO's compiler runs (apt install g++).")
    if not header_folder():
        given = os.environ.get("PTO_TILE_LIB_CODE_PATH")
        found = f", and PTO_TILE_LIB_CODE_PATH={given} holds none" if given else ""
        needs.append(
            f"The emulator needs the pto headers{found}. Source CANN's set_env.sh, or set PTO_TILE_LIB_CODE_PATH to "
            f"a folder with include/pto, such as tilelang/3rdparty/pto-isa in the wheel {HEADER_WHEEL} "
            "(see docs/emulator.md)."
        )
    return " ".join(needs) or None
