"""PyPTO compiles a variant inside its first launch. This notes when it does, and keeps its files if it fails."""

import atexit
import functools
import os
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

from pypto_moe.interfaces.runtime import cache, environment, npu
from pypto_moe.interfaces.runtime.files import cache_dir, probe
from pypto_moe.interfaces.runtime.launch import Launch
from pypto_moe.interfaces.runtime.log import logger
from pypto_moe.interfaces.runtime.npu import ai_cpus

started: list[float] = []  # when the compile of the launch that is under way began, if it has one
seconds: list[float] = []  # of each variant that this process has compiled
_keeps_files = False


class _Stopped(BaseException):
    """Not an Exception, which PyPTO would wrap in an error of its own."""


@functools.cache
@cache.writing()
def redirect_output() -> None:
    """PyPTO would leave its build files in the working and home directories."""
    probe(cache_dir())
    folder, owner = tempfile.mkdtemp(dir=cache_dir(), prefix="npu-"), os.getpid()

    def remove() -> None:
        if os.getpid() == owner and not _keeps_files:
            shutil.rmtree(folder, ignore_errors=True)

    atexit.register(remove)
    os.environ.setdefault("TILE_FWK_OUTPUT_DIR", folder)
    os.environ.setdefault("PYPTO_HOME", folder)


def watched(kernel: Any) -> Any:
    """The jit function. PyPTO's launcher calls its `compile` when it has no variant for a launch."""

    def compile_variant(*arguments: Any) -> None:
        if started:  # PyPTO drops an empty binary without a word, and compiles again at the next call
            cause = "" if environment.cann() else ", since ASCEND_HOME_PATH names no CANN. Source CANN's set_env.sh"
            raise RuntimeError(f"PyPTO compiled an empty binary and launched nothing{cause}.")
        started.append(time.perf_counter())
        ai_cpus.share()
        type(kernel).compile(kernel, *arguments)

    kernel.compile = compile_variant
    return kernel


def rehearse(kernel: Any, tensors: list[Any], keywords: dict[str, Any]) -> bool:
    """Call the kernel, and stop PyPTO at its last step before the launch: asking for a workspace.

    Returns False if it did not ask.
    """

    def stop(size: int) -> int:
        raise _Stopped

    kernel.alloc = stop
    try:
        kernel(*tensors, **keywords)
    except _Stopped:
        return True
    finally:
        del kernel.alloc
    return False


def note_success(launch: Launch) -> None:
    seconds.append(time.perf_counter() - started[0])
    started.clear()
    logger.info(
        "pypto-moe compiled %s%s in %.1f s. The %d variants so far hold about %.1f GB of the NPU.",
        launch.problem or launch.kernel,
        " for graphs" if launch.keeps_schedule else "",
        seconds[-1],
        len(seconds),
        npu.chip().held_bytes(len(seconds)) / 1e9,
    )


def note_failure() -> str:
    """Returns advice. PyPTO 9.1 hides its compilers' errors, and then fails with `_Map_base::at`."""
    global _keeps_files
    _keeps_files = True
    started.clear()
    log = os.environ.get("ASCEND_PROCESS_LOG_PATH") or Path.home() / "ascend/log"
    advice = (
        f"\nIt was being compiled. Its sources stay in {os.environ['TILE_FWK_OUTPUT_DIR']}, and CANN logs to {log}."
    )
    if missing := [tool for tool in environment.DEVICE_TOOLS if not shutil.which(tool)]:
        advice += f" PyPTO runs {' and '.join(missing)} by name, which PATH lacks."
    if npu.is_capturing():
        advice += " To compile before the capture, name this token count in pypto_moe.warmup(..., tokens=[...])."
    return advice
