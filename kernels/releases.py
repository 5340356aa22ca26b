"""Which PyPTO is installed. Imports neither PyPTO nor torch.

Every PyPTO inside CANN calls itself 0.2.1, so a release is recognised by its files.
"""

import functools
import hashlib
import importlib.util
from enum import IntEnum
from pathlib import Path

FRONT_END = ("config.py", "tensor.py", "frontend/parser/entry.py")
FRONT_END_OF_9_2 = "e9d100aa1721c9977d4a3c566eb4e0b1ad7000e8c57710b836a163114e12ec03"  # SHA-256 at 9.2.0-beta.2


class Release(IntEnum):
    """From the oldest to the newest."""

    WHEEL = 0  # 0.2.0, as pip installs it
    CANN_9_1 = 1
    CANN_9_2 = 2
    UNTRIED = 3  # newer than any that we have run. It is treated as the newest that we know

    def __str__(self) -> str:
        return ("0.2.0", "CANN 9.1", "CANN 9.2", "later than CANN 9.2.0-beta.2")[self]


def folder() -> Path:
    spec = importlib.util.find_spec("pypto")
    if spec is None or spec.origin is None:
        raise RuntimeError("PyPTO is not installed. Set CANN up, or run: pip install 'pypto>=0.2,<0.3'")
    return Path(spec.origin).parent


def identify(package: Path) -> Release:
    """The release in this `pypto` folder."""
    if not all((package / name).is_file() for name in (*FRONT_END, "enum.py")):
        return Release.UNTRIED
    if not any((package / name).exists() for name in ("_loader.py", "pil/compile_pipeline.py")):  # both came with 9.2
        return Release.CANN_9_1 if b"PrecisionType" in (package / "enum.py").read_bytes() else Release.WHEEL
    front_end = b"".join((package / name).read_bytes() for name in FRONT_END)
    return Release.CANN_9_2 if hashlib.sha256(front_end).hexdigest() == FRONT_END_OF_9_2 else Release.UNTRIED


@functools.cache
def installed() -> Release:
    return identify(folder())
