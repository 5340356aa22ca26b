"""What is installed. Imports nothing heavy, so that it works where torch does not."""

import importlib.metadata
import os
import platform
import re
from pathlib import Path


def installed(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def cann() -> str | None:
    """CANN's version, or None if its environment is not set up."""
    home = os.environ.get("ASCEND_HOME_PATH")
    if not home or not Path(home).is_dir():
        return None
    for path in [*Path(home).glob("*/ascend_toolkit_install.info"), *Path(home).glob("*/version.info")]:
        if match := re.search(r"(?im)^version=(.+)$", path.read_text(errors="replace")):
            return match[1].strip()
    return "unknown version"


def versions() -> dict[str, str | None]:
    packages = {name: installed(name) for name in ("pypto-moe", "pypto", "torch", "torch_npu")}
    return {**packages, "cann": cann(), "python": platform.python_version(), "platform": platform.platform()}
