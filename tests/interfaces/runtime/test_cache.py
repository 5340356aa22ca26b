"""A cache that is damaged, full or read-only."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

import pypto_moe
from pypto_moe.interfaces.cpu import dialects, toolchain
from pypto_moe.interfaces.runtime import cache, files
from pypto_moe.interfaces.runtime.npu import compiles

DAMAGE = {
    "emptied": lambda path: path.write_bytes(b""),
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "deleted": lambda path: path.unlink(),
}


def dot():
    return pypto_moe.gate(torch.ones(1, 8), torch.ones(1, 8)).item()


@pytest.mark.any_pypto
@pytest.mark.parametrize("victim", ["lib/code.so", files.SEAL])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_build_is_made_again_only_after_damage(tmp_path, monkeypatch, damage, victim):
    monkeypatch.setenv("PYPTO_MOE_CACHE", str(tmp_path))
    builds = []

    def make(folder):
        builds.append(folder)
        (folder / "lib").mkdir()
        (folder / "lib/code.so").write_text("machine code")

    folder = cache.cached("thing", make)
    assert cache.cached("thing", make) == folder and len(builds) == 1
    DAMAGE[damage](folder / victim)
    assert (cache.cached("thing", make) / "lib/code.so").read_text() == "machine code" and len(builds) == 2
    assert [path for path in tmp_path.iterdir() if path.is_dir()] == [folder]


def test_a_call_works_after_damage_to_the_interpreters_library(tmp_path, monkeypatch):
    built = toolchain.interpreter_library()
    monkeypatch.setenv("PYPTO_MOE_CACHE", str(tmp_path))
    monkeypatch.setattr(toolchain, "_build_library", lambda folder: shutil.copy(built, folder))  # saves a minute
    for damage in DAMAGE.values():
        damage(toolchain.interpreter_library())
        assert dot() == 8


@pytest.mark.sweep
@pytest.mark.emulator
@pytest.mark.parametrize("damage", ["truncated", "deleted"])
def test_a_call_works_after_damage_to_all_of_the_emulators_builds(tmp_path, monkeypatch, damage):
    monkeypatch.setenv("PYPTO_MOE_CACHE", str(tmp_path))
    monkeypatch.setenv("PYPTO_MOE_CPU", "emulator")
    assert dot() == 8
    for path in [*tmp_path.glob("emulator/**/*"), *tmp_path.glob("generated/**/*")]:
        if path.is_file() and path.name != files.SEAL:
            DAMAGE[damage](path)
    assert dot() == 8


@pytest.mark.parametrize("runner", ["interpreter", pytest.param("emulator", marks=pytest.mark.emulator)])
@pytest.mark.parametrize("folder", ["/proc", "/proc/new"])
def test_a_cache_that_takes_no_files(monkeypatch, folder, runner):
    monkeypatch.setenv("PYPTO_MOE_CACHE", folder)
    monkeypatch.setenv("PYPTO_MOE_CPU", runner)
    with pytest.raises(pypto_moe.KernelError, match=rf"cache {folder} \(.+\)\. Set PYPTO_MOE_CACHE"):
        dot()


def test_such_a_cache_on_an_npu(launches, monkeypatch):
    monkeypatch.setenv("PYPTO_MOE_CACHE", "/proc")
    compiles.redirect_output.cache_clear()
    with pytest.raises(pypto_moe.KernelError, match=r"cache /proc \(.+\)\. Set PYPTO_MOE_CACHE"):
        dot()


CALLS = """
import subprocess, sys, torch, pypto_moe
def call(tokens):
    try:
        print(pypto_moe.gate(torch.ones(8, 1024), torch.ones(tokens, 1024))[0, 0].item())
    except pypto_moe.KernelError as error:
        print(error)
for options, tokens in (("ro", 1), ("rw,size=1m", 512), ("size=1m", 220), ("size=256m", 1)):
    subprocess.run(["mount", "-o", f"remount,{options}", sys.argv[1]], check=True)
    call(tokens)
"""


def test_a_real_disk_that_is_read_only_then_full_then_mended(tmp_path):
    """It fills up first as the job is written, and then within the job."""
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = f"mount -t tmpfs tmpfs {tmp_path}"
    if not shutil.which("unshare") or subprocess.run([*private, mount], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    script = f'{mount} && ln -s "$1" "$4" {tmp_path} && PYPTO_MOE_CACHE={tmp_path} exec "$2" -c "$3" {tmp_path}'
    arguments = "sh", toolchain.interpreter_library().parent, sys.executable, CALLS, toolchain.overrides().parent
    done = subprocess.run([*private, script, *arguments], capture_output=True, text=True)
    causes = "Read-only file system", "No space left on device", "No space left on device"
    refusals = [f"Cannot write to the cache {tmp_path} ({cause}). {files.MEND_CACHE}" for cause in causes]
    assert done.stdout.splitlines() == [*refusals, "1024.0"], done.stderr


def test_two_pyptos_of_one_version_do_not_share_an_interpreter(tmp_path, monkeypatch):
    """A PyPTO on PYTHONPATH that has no metadata gets the version of pip's. With the other's library, it crashes."""
    monkeypatch.setenv("PYPTO_MOE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(toolchain, "_build_library", lambda folder: (folder / toolchain.LIBRARY).touch())

    def library(name, source):
        package = tmp_path / name
        for file in ("frontend/parser/entry.py", f"lib/{dialects.installed().calculator}/calc_torch.cpp"):
            (package / file).parent.mkdir(parents=True)
            (package / file).write_text(source)
        monkeypatch.setattr(toolchain.releases, "folder", lambda: package)
        return toolchain.interpreter_library()

    assert library("first", "// old") == library("reinstalled", "// old") != library("second", "// new")
