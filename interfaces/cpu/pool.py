"""Worker processes for PyPTO's CPU tools, which can crash, exit, leak or stay broken after an error."""

import atexit
import contextlib
import os
import pickle
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

import torch

from pypto_moe.interfaces.cpu import toolchain
from pypto_moe.interfaces.runtime import cache
from pypto_moe.interfaces.runtime.files import cache_dir
from pypto_moe.interfaces.runtime.launch import KernelError, Launch
from pypto_moe.kernels import releases
from pypto_moe.kernels.chips import Chip
from pypto_moe.kernels.releases import Release

MAX_WORKERS = min(len(os.sched_getaffinity(0)), 8)
DEFAULT_TIMEOUT = 900  # seconds. The longest sound jobs take a few minutes on a busy machine


def _timeout() -> int:
    text = os.environ.get("PYPTO_MOE_TIMEOUT") or str(DEFAULT_TIMEOUT)
    if not text.isdecimal() or not int(text):
        raise ValueError(f"PYPTO_MOE_TIMEOUT must be a positive whole number of seconds, got {text!r}")
    return int(text)


class Worker:
    """A `worker.py` process and its private folder. It runs one job at a time."""

    def __init__(self, chip: Chip) -> None:
        overrides = toolchain.overrides()
        search_path = [str(toolchain.pypto_for_950())] if chip.is_950 else []
        search_path += [os.path.abspath(entry) for entry in sys.path]
        self.chip = chip
        self.folder = Path(tempfile.mkdtemp(dir=cache_dir(), prefix="worker-"))
        (self.folder / "settings.json").write_text(toolchain.settings_for(chip))
        environment = {
            **os.environ,
            **dict.fromkeys(("TILE_FWK_OUTPUT_DIR", "ASCEND_PROCESS_LOG_PATH", "PYPTO_HOME"), str(self.folder)),
            **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"),  # safe to fork
            "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # the interpreter spends half its time on page faults
            "PYPTO_MOE_CACHE": str(cache_dir()),  # a relative path would mean another folder to the worker
            "PYTHONPATH": os.pathsep.join(search_path),
            "TILEFWK_CONFIG_PATH": str(self.folder / "settings.json"),
            "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
        }
        environment.pop("ASCEND_HOME_PATH", None)
        with (self.folder / "terminal.log").open("ab") as terminal:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "pypto_moe.interfaces.cpu.worker", overrides],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=terminal,
                bufsize=0,
                cwd=self.folder,
                env=environment,
                start_new_session=True,
            )

    @cache.writing()  # before `close` leaves room
    def call(self, job: str, arguments: dict[str, Any]) -> Any:
        assert self.process.stdin and self.process.stdout
        seconds = _timeout()
        torch.save((job, arguments), self.folder / "job.pt")
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(b"\n")
        answer = select.poll()
        answer.register(self.process.stdout, select.POLLIN)
        if not answer.poll(seconds * 1000):
            cause = f"the job `{job}` was stopped after {seconds} s. PYPTO_MOE_TIMEOUT sets that limit."
            raise self._failure(arguments["launch"], cause)
        status, _, write_fault = self.process.stdout.readline().strip().partition(b" ")
        if write_fault:
            raise OSError(int(write_fault), os.strerror(int(write_fault)))
        terminal = self.folder / "terminal.log"
        chatter = terminal.read_text(errors="replace")
        terminal.write_text("")
        if os.environ.get("PYPTO_MOE_VERBOSE"):
            print(chatter, end="", file=sys.stderr)
        result = self.folder / "result.pickle"
        if status != b"0":
            raise self._failure(arguments["launch"], f"{_describe_exit(status)}\n{chatter[-3000:]}".strip())
        succeeded, value = pickle.loads(result.read_bytes())
        result.unlink()
        if not succeeded:
            raise self._failure(arguments["launch"], value)
        return value

    def _failure(self, launch: Launch, cause: str) -> KernelError:
        if releases.installed() is Release.UNTRIED:
            cause += f"\nThe CPU tools are untried on this PyPTO, which is {Release.UNTRIED}."
        return KernelError(f"{launch.kernel}: {cause}{launch.suspected_entry()}")

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.communicate()
        shutil.rmtree(self.folder, ignore_errors=True)


def _describe_exit(status: bytes) -> str:
    if not status:
        return "PyPTO's worker process ended."
    code = int(status)
    return f"PyPTO crashed ({signal.Signals(-code).name})." if code < 0 else f"PyPTO exited with status {code}."


_idle: list[Worker] = []
_lock = threading.Lock()
_slots = threading.Semaphore(MAX_WORKERS)


@cache.writing()
def call(job: str, chip: Chip, /, **arguments: Any) -> Any:
    """Run a function of `jobs.py` in a fresh process and return its result."""
    with _slots:
        with _lock:
            worker = next((idle for idle in _idle if idle.chip == chip and idle.folder.parent == cache_dir()), None)
            if worker:
                _idle.remove(worker)
        if worker and (worker.process.poll() is not None or not worker.folder.exists()):
            worker.close()
            worker = None
        worker = worker or Worker(chip)
        try:
            result = worker.call(job, arguments)
        except BaseException:
            worker.close()
            raise
        with _lock:
            _idle.append(worker)
        return result


@atexit.register
def close_all() -> None:
    with _lock:
        while _idle:
            _idle.pop().close()


def _forget_parents_workers() -> None:
    global _idle, _lock, _slots
    _idle, _lock, _slots = [], threading.Lock(), threading.Semaphore(MAX_WORKERS)


os.register_at_fork(after_in_child=_forget_parents_workers)
