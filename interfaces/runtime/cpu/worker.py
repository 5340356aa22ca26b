"""The worker process: imports PyPTO once, then runs each job in a fork of itself.

No job ever runs here, so nothing that a job breaks or leaks reaches the next one, and no thread exists to upset a fork.
A line on stdin starts `job.pt`. The answer is the fork's exit status on stdout, and `result.pickle`.
"""

import ctypes
import os
import pickle
import shutil
import signal
import sys
from pathlib import Path

import torch

from pypto_moe.interfaces.runtime.cpu import artifacts, jobs


def _run_job(folder: Path) -> None:
    try:
        name, arguments = torch.load(folder / "job.pt", mmap=True, weights_only=False)
        result = True, getattr(jobs, name)(folder, **arguments)
    except Exception as error:
        # A Python traceback of PyPTO's ends in native frames, and the cause of a failed pass is only in its log.
        lines = [line for line in f"{type(error).__name__}: {error}".splitlines() if line and ".so" not in line]
        result = False, "\n".join(lines + artifacts.logged_errors(folder)[:8])
    (folder / "result.pickle").write_bytes(pickle.dumps(result))
    ctypes.CDLL(None).fflush(None)


def _hide_python3(folder: Path) -> None:
    """After each run the cost model starts three `python3` plotting scripts, whose pictures we do not use."""
    shim = folder / "bin/python3"
    shim.parent.mkdir()
    shim.write_text("#!/bin/sh\n")
    shim.chmod(0o755)
    os.environ["PATH"] = f"{shim.parent}{os.pathsep}{os.environ.get('PATH', '')}"


def main() -> None:
    folder = Path.cwd()
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    _hide_python3(folder)
    signal.signal(signal.SIGSEGV, signal.SIG_DFL)  # PyPTO 9.1's handler would report a crash as exit status 1
    try:
        while sys.stdin.readline():
            if (child := os.fork()) == 0:
                status = 1
                try:
                    _run_job(folder)
                    status = 0
                finally:
                    os._exit(status)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            print(*artifacts.logged_errors(folder)[:8], sep="\n", file=sys.stderr, flush=True)
            artifacts.clear(folder)
            (folder / "job.pt").unlink()
            print(status, file=answers)
    finally:  # the owner has gone
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
