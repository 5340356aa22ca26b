"""The interpreter's worker processes."""

import multiprocessing
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import pypto_moe
from pypto_moe.interfaces.cpu import host, pool, toolchain
from pypto_moe.interfaces.runtime.files import cache_dir
from pypto_moe.kernels import releases
from pypto_moe.kernels.releases import Release
from support.cases import faulty_launch

CALL = "import torch, pypto_moe; print(pypto_moe.gate(torch.ones(1, 8), torch.ones(1, 8)).item())"


def dot(value):
    return pypto_moe.gate(torch.full((1, 8), float(value)), torch.ones(1, 8)).item()


@pytest.mark.parametrize(
    ("fault", "cause"), [("raises", "(?i)shape|broadcast"), ("segfaults", "SIGSEGV"), ("exits", "exited with status 1")]
)
def test_a_failure_names_its_cause_and_the_next_call_works(fault, cause):
    launch = faulty_launch(fault)
    with pytest.raises(pypto_moe.KernelError, match=cause):
        host.interpret(launch)
    assert not launch.tensors["out"].any()
    assert dot(1) == 8


def test_a_failed_pass_carries_the_log():
    with pytest.raises(pypto_moe.KernelError, match=r"(?s)\[ERROR\].*UB"):
        host.compile_fully(faulty_launch("overflows", torch.randn(128, 1024)))


def test_a_worker_that_died_while_idle_is_replaced():
    assert dot(1) == 8
    for worker in pool._idle:
        worker.process.kill()
        worker.process.wait()
    assert dot(2) == 16


def test_threads():
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(dot, range(8))) == [8 * value for value in range(8)]


def test_forked_processes_get_workers_of_their_own():
    assert dot(1) == 8
    with multiprocessing.get_context("fork").Pool(2, initializer=torch.set_num_threads, initargs=(1,)) as processes:
        assert processes.map_async(dot, range(4)).get(timeout=120) == [0, 8, 16, 24]
    assert dot(2) == 16


def test_jobs_leave_nothing_in_the_worker():
    def state():
        dot(1)
        (worker,) = pool._idle
        with open(f"/proc/{worker.process.pid}/statm") as status:
            return sorted(path.name for path in worker.folder.rglob("*") if path.is_file()), int(
                status.read().split()[1]
            )

    pool.close_all()
    files, pages = state()
    later_files, later_pages = [state() for _ in range(10)][-1]
    assert later_files == files and later_pages - pages < 256


def run_call(tmp_path, **environment):
    (tmp_path / "home").mkdir()
    environment = {**os.environ, "HOME": str(tmp_path / "home"), **environment}
    return subprocess.run(
        [sys.executable, "-c", CALL], cwd=tmp_path / "home", env=environment, capture_output=True, text=True
    )


def test_no_litter_and_no_chatter(tmp_path):
    builds = [library.parent for library in (toolchain.interpreter_library(), toolchain.overrides())]
    (tmp_path / "cache").mkdir()
    for build in builds:
        (tmp_path / "cache" / build.name).symlink_to(build)
    done = run_call(tmp_path, PYPTO_MOE_CACHE=str(tmp_path / "cache"))
    assert (done.stdout, done.stderr) == ("8.0\n", "")
    assert os.listdir(tmp_path / "home") == [] and set(os.listdir(tmp_path / "cache")) == {b.name for b in builds}


def test_chatter_on_request(monkeypatch, capfd):
    monkeypatch.setenv("PYPTO_MOE_VERBOSE", "1")
    with pytest.raises(pypto_moe.KernelError):
        host.compile_fully(faulty_launch("overflows", torch.randn(128, 1024)))
    assert "PYPTO" in capfd.readouterr().err


def test_no_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("PYPTO_MOE_CACHE", str(tmp_path))
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CXX", raising=False)
    with pytest.raises(pypto_moe.KernelError, match=r"need a C\+\+ compiler"):
        dot(1)
    assert [path for path in cache_dir().iterdir() if path.is_dir()] == []


def test_a_job_that_never_ends_is_stopped(monkeypatch):
    assert dot(1) == 8
    with monkeypatch.context() as patch:
        patch.setenv("PYPTO_MOE_TIMEOUT", "1")
        with pytest.raises(pypto_moe.KernelError, match=r"stopped after 1 s\. PYPTO_MOE_TIMEOUT"):
            host.interpret(faulty_launch("hangs"))
        patch.setenv("PYPTO_MOE_TIMEOUT", "soon")
        with pytest.raises(ValueError, match="PYPTO_MOE_TIMEOUT must be"):
            dot(1)
    assert dot(2) == 16


def test_pypto_calls_our_overrides(tmp_path, monkeypatch):
    pool.close_all()
    monkeypatch.setenv("LD_DEBUG", "bindings")
    monkeypatch.setenv("LD_DEBUG_OUTPUT", str(tmp_path / "bindings"))
    assert dot(1) == 8
    pool.close_all()
    log = "".join(path.read_text() for path in tmp_path.glob("bindings.*"))
    bound = re.findall(r"libtile_fwk_\w+\.so \S+ to \S+/overrides\.so .*(CtrlServer\w*|DumpTensorBinary)", log)
    for_the_wheel = {"CtrlServer", "CtrlServerInit"} if releases.installed() is Release.WHEEL else set()
    assert set(bound) == {"DumpTensorBinary"} | for_the_wheel
