"""The worker process: imports PyPTO once, then runs each job in a fork of itself.

No job ever runs here, so nothing that a job breaks or leaks reaches the next one, and no thread exists to upset a fork.
A line on stdin starts `job.pt`. The answer is the fork's exit status on stdout, and `result.pickle`. If the folder
can take no more, an errno follows the status. The end of stdin ends the worker and its job, however the owner went.
"""

import contextlib
import ctypes
import os
import pickle
import select
import shutil
import signal
import sys
from pathlib import Path

import torch

from pypto_moe.interfaces.runtime import files

ctypes.CDLL(sys.argv[1], mode=ctypes.RTLD_GLOBAL)  # `toolchain.overrides`, which must be loaded before PyPTO

from pypto_moe.interfaces.cpu import artifacts, jobs  # noqa: E402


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


def _run_in_fork(folder: Path) -> int:
    """The job's exit status."""
    ended, alive = os.pipe()  # the fork holds one end open for as long as it lives
    if (child := os.fork()) == 0:
        status = 1
        try:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            _run_job(folder)
            status = 0
        finally:
            os._exit(status)
    os.close(alive)
    if sys.stdin.fileno() in select.select([sys.stdin.fileno(), ended], [], [])[0]:  # nothing is sent during a job
        sys.exit()
    os.close(ended)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def _end_job() -> None:
    """The worker leads a process group, which holds the fork and the compilers that it started."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.killpg(os.getpid(), signal.SIGTERM)
    with contextlib.suppress(ChildProcessError):
        os.wait()


def main() -> None:
    folder = Path.cwd()
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    _hide_python3(folder)
    signal.signal(signal.SIGSEGV, signal.SIG_DFL)  # PyPTO 9.1's handler would report a crash as exit status 1
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        while sys.stdin.readline():
            status = _run_in_fork(folder)
            try:
                files.probe(folder)  # on a full disk, PyPTO cuts its files short without a word
            except OSError as fault:
                print(status, fault.errno, file=answers)
                return
            print(*artifacts.logged_errors(folder)[:8], sep="\n", file=sys.stderr, flush=True)
            artifacts.clear(folder)
            (folder / "job.pt").unlink()
            print(status, file=answers)
    finally:
        _end_job()
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
