"""How the PyPTO releases that the CPU tools support differ. Imports neither torch nor PyPTO.

Every PyPTO inside CANN calls itself 0.2.1, so a release is recognised by its files.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

ASCEND_950 = {
    "NpuArch": 3510,
    "ai_core_cnt": 28,
    "cube_core_cnt": 28,
    "vector_core_cnt": 56,
    "ub_size": 253952,
    "l0_c_size": 262144,
}


class Release(NamedTuple):
    name: str
    calculator: str  # the sources of the interpreter's library, under `lib`
    calculator_includes: tuple[str, ...]
    describe_950: Callable[[Path, dict[str, Any]], None]  # edits a copy of `lib/configs`, or its global settings


def _edit_the_910(configs: Path, settings: dict[str, Any]) -> None:
    """The wheel describes no other chip."""
    chip = (configs / "A2A3.ini").read_text()
    for key, value in ASCEND_950.items():
        chip = re.sub(rf"(?m)^{key}=.*$", f"{key}={value}", chip)
    (configs / "A2A3.ini").write_text(chip)


def _choose_the_950(configs: Path, settings: dict[str, Any]) -> None:
    settings["platform"]["device_platform"] = "ASCEND_950PR_9579"  # the one with 28 cores


WHEEL = Release("0.2.0", "calculator/src", ("calculator/include",), _edit_the_910)
CANN_9_1 = Release(
    "CANN 9.1", "framework/src/calculator", ("framework/include", "framework/3rd/include"), _choose_the_950
)


def identify(package: Path) -> Release | None:
    """The release in this `pypto` folder, or None if the CPU tools do not know it."""
    entry = package / "frontend/parser/entry.py"
    if not entry.is_file() or "new_ir" in entry.read_text(errors="replace"):  # the front end of CANN 9.2
        return None
    return next((release for release in (WHEEL, CANN_9_1) if (package / "lib" / release.calculator).is_dir()), None)
