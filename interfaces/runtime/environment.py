"""What is installed. Imports nothing heavy, so that it works where torch does not."""

import functools
import hashlib
import importlib.metadata
import os
import platform
import re
from pathlib import Path

from packaging.version import Version

import pypto_moe

DRIVER_INFO = Path("/usr/local/Ascend/driver/version.info")
# What PyPTO runs by name to compile for a chip, and where each comes from.
DEVICE_TOOLS = {"make": "the package make", "bisheng": "CANN", "ld.lld": "CANN", "objcopy": "the package binutils"}


def installed(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _version_in(path: Path) -> str | None:
    try:
        match = re.search(r"(?im)^version=(.+)$", path.read_text(errors="replace"))
    except OSError:
        return None
    return match[1].strip() if match else None


def cann() -> str | None:
    """CANN's version, or None if its environment is not set up."""
    home = os.environ.get("ASCEND_HOME_PATH")
    if not home or not Path(home).is_dir():
        return None
    paths = [*Path(home).glob("*/ascend_toolkit_install.info"), *Path(home).glob("*/version.info")]
    return next(filter(None, map(_version_in, paths)), "unknown version")


def why_no_graphs() -> str | None:
    """What makes torch_npu refuse every capture, if anything does. Blocking launches turn its task queue off."""
    if os.environ.get("TASK_QUEUE_ENABLE", "").strip() == "2" and os.environ.get("ASCEND_LAUNCH_BLOCKING") != "1":
        return "torch_npu captures no graph with TASK_QUEUE_ENABLE=2. Set it to 1, or unset it."
    return None


def driver() -> str | None:
    """The NPU driver's version, or None if it cannot be read."""
    return _version_in(DRIVER_INFO)


def release(version: str | None) -> Version | None:
    """The first two numbers of a version. Ascend's, such as 8.3.RC1.alpha002, go on in forms that Python's lack."""
    match = re.match(r"\d+\.\d+", version or "")
    return Version(match[0]) if match else None


def versions() -> dict[str, str | None]:
    packages = {name: installed(name) for name in ("pypto-moe", "pypto", "torch", "torch_npu")}
    return {
        **packages,
        "cann": cann(),
        "driver": driver(),
        "python": platform.python_version(),
        "platform": platform.platform(),
    }


@functools.cache
def sources() -> str:
    """A digest of our own code. Unlike the version, it changes with every edit."""
    package = Path(pypto_moe.__file__).parent
    paths = [path for name in ("kernels", "interfaces") for path in sorted((package / name).rglob("*.py"))]
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in paths)).hexdigest()[:20]
