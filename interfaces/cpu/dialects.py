"""How the files and private names that the CPU tools use differ between PyPTO releases."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from pypto_moe.kernels import releases
from pypto_moe.kernels.releases import Release

ASCEND_950 = {
    "NpuArch": 3510,
    "ai_core_cnt": 28,
    "cube_core_cnt": 28,
    "vector_core_cnt": 56,
    "ub_size": 253952,
    "l0_c_size": 262144,
}


class Dialect(NamedTuple):
    calculator: str  # the sources of the interpreter's library, under `lib`
    calculator_includes: tuple[str, ...]
    describe_950: Callable[[Path, dict[str, Any]], None]  # edits a copy of `lib/configs`, or its global settings
    set_location: str  # the function of `pypto_impl` that tells the next op its file and line
    # The files that the verifier writes.
    comparisons: str
    executed_ops: str
    exceptions: str
    exception_mark: str  # how a line of that last file starts
    columns: dict[str, str]  # from their names in the first two to 0.2.0's


def _edit_the_910(configs: Path, settings: dict[str, Any]) -> None:
    """The wheel describes no other chip."""
    chip = (configs / "A2A3.ini").read_text()
    for key, value in ASCEND_950.items():
        chip = re.sub(rf"(?m)^{key}=.*$", f"{key}={value}", chip)
    (configs / "A2A3.ini").write_text(chip)


def _choose_the_950(configs: Path, settings: dict[str, Any]) -> None:
    settings["platform"]["device_platform"] = "ASCEND_950PR_9579"  # the one with 28 cores


OF_THE_WHEEL = Dialect(
    calculator="calculator/src",
    calculator_includes=("calculator/include",),
    describe_950=_edit_the_910,
    set_location="SetLocation",
    comparisons="verify_result_brief.csv",
    executed_ops="verify_result_metadata.csv",
    exceptions="verify_exception.log",
    exception_mark="[VERIFY]",
    columns={},
)
OF_CANN = Dialect(
    calculator="framework/src/calculator",
    calculator_includes=("framework/include", "framework/3rd/include"),
    describe_950=_choose_the_950,
    set_location="SetSpan",
    comparisons="verify_graph_result_brief.csv",
    executed_ops="verify_graph_data_metainfo.csv",
    exceptions="verify_graph_result_brief.log",
    exception_mark="[VERIFY:EXCEPTION",
    columns={
        "B>PHASE_NAME": "passName",
        "IO_FLAG": "ioflag",
        "AB>RESULT": "verifyResult",
        "AB>fail_cnt/warn_cnt/tol_cnt": "errorCount",
        "AB>mae_top8": "maxAbsDiff",
        ":opcode": "opCode",
        ":symbol": "outputSymbol",
        ":validshape": "outputValidShape",
        ":inputValidShape": "inputValidShape",
        "OP_ATTR_SYM_OFFSET": "offset",
        "FILENAME": "outputTensor",
        "INPUT_FILENAMES": "inputTensors",
        "INPUT:validshape": "inputValidShape",  # these two in 9.2
        "INPUT:FILENAMES": "inputTensors",
    },
)


def installed() -> Dialect:
    return OF_THE_WHEEL if releases.installed() is Release.WHEEL else OF_CANN
