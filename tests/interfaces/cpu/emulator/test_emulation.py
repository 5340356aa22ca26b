"""The emulator as the public ops use it: the variable, poison, numbers, the cache and what it needs."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import pypto_moe
from pypto_moe.interfaces.cpu import host, pool
from pypto_moe.interfaces.cpu.emulator import build, execution, requirements
from pypto_moe.interfaces.runtime.files import cache_path
from pypto_moe.kernels.catalog import OUTPUT, SCRATCH, Kernel
from pypto_moe.tools.workloads import MoeFusion, SelectExperts
from support.cases import SMALL, assert_matches_reference
from support.emulation import adds_one, damaged, launch_of


@pytest.fixture
def jobs(monkeypatch):
    """Selects the emulator, and lists the jobs that workers get."""
    monkeypatch.setenv("PYPTO_MOE_CPU", "emulator")
    names, call = [], pool.call
    monkeypatch.setattr(pool, "call", lambda job, *rest, **named: names.append(job) or call(job, *rest, **named))
    return names


@pytest.mark.emulator
def test_a_public_op_runs_its_generated_code(jobs):
    assert_matches_reference(MoeFusion(SMALL, 5), torch.device("cpu"))
    assert jobs == ["generate", "emulate"]


@pytest.mark.emulator
def test_the_columns_beside_an_output_window_survive(jobs):
    workload = SelectExperts(SMALL, 5)
    arguments, weights, ids = workload.arguments(), torch.full((5, 9), 7.0), torch.full((5, 6), 7, dtype=torch.int32)
    result = workload.call(arguments | {"topk_weights": weights[:, 2:6], "topk_ids": ids[:, :4]})
    assert workload.check(arguments, result)["ids"].value == 0
    assert (weights[:, :2] == 7).all() and (weights[:, 6:] == 7).all() and (ids[:, 4:] == 7).all()


def test_values_are_still_checked(jobs):
    x, w13, w2 = (torch.ones(shape, dtype=torch.bfloat16) for shape in ((1, 64), (2, 64, 128), (2, 64, 64)))
    with pytest.raises(ValueError, match="topk_ids must hold values from -1 to 1"):
        pypto_moe.fused_experts(x, w13, w2, torch.ones(1, 1), torch.tensor([[2]], dtype=torch.int32))
    with pytest.raises(ValueError, match="group_list must hold values"):
        pypto_moe.grouped_matmul_finalize_routing(x.char(), w2.char(), torch.tensor([0, 5]))
    assert jobs == []


def test_a_bad_value_names_the_variable(monkeypatch):
    monkeypatch.setenv("PYPTO_MOE_CPU", "simulator")
    with pytest.raises(ValueError, match="PYPTO_MOE_CPU must be 'interpreter' or 'emulator', got 'simulator'"):
        pypto_moe.gate(torch.ones(1, 8), torch.ones(1, 8))


@pytest.mark.emulator
def test_unwritten_rows_of_an_output_are_poison():
    launch = adds_one(out=torch.zeros(10, 64))
    host.emulate(launch)
    assert torch.equal(launch.tensors["out"][:8], launch.first + 1) and launch.tensors["out"][8:].isnan().all()


@pytest.mark.emulator
def test_scratch_is_poison():
    x, out = torch.randn(8, 64), torch.zeros(8, 64)
    host.emulate(launch_of("adds_scratch", x, torch.ones(8, 64), out))
    assert torch.equal(out, x + 1)
    host.emulate(launch_of("adds_scratch", x, torch.ones(8, 64), out, roles={"scratch": SCRATCH}))
    assert out.isnan().all()


@pytest.mark.emulator
def test_buffers_are_poison_in_each_task():
    launch = launch_of("adds_scratch", torch.randn(16, 64), torch.ones(16, 64), torch.zeros(16, 64))
    program = damaged(host.generate(launch), r"TLoad.*", "")
    program = damaged(
        program, r"TStore.*", r"\g<0> pipe_barrier(PIPE_ALL); for (int i = 0; i < 1024; i++) ((int*)get_imm(0))[i] = 0;"
    )
    assert execution.run(program, launch).tasks == 2
    assert launch.tensors["out"].isnan().all()


@pytest.mark.emulator
def test_empty_instructions_are_counted():
    launch = adds_one()
    program = host.generate(launch)
    assert execution.run(program, launch) == (1, 0, 0)
    ub = "(float*)get_imm(0)"
    empty = f"copy_ubuf_to_ubuf({ub}, {ub}, 0, 0, 1, 0, 0);" + 2 * f"vabs({ub}, {ub}, 0, 1, 1, 8, 8);"
    assert execution.run(damaged(program, r"TStore.*", rf"\g<0> {empty}"), launch) == (1, 1, 2)


@pytest.mark.emulator
def test_conversions_round_as_torch_does():
    """At every finite fp16 value, and at each tie between two."""
    exact = torch.arange(0x7C00, dtype=torch.int16).view(torch.float16).float()
    ties = (exact + torch.cat([exact[1:], torch.tensor([65536.0])])) / 2
    x = torch.cat([exact, ties, -ties, ties.nextafter(exact)]).view(-1, 128)
    root, logarithm, half, bfloat = *(torch.zeros_like(x) for _ in range(3)), torch.zeros_like(x).bfloat16()
    host.emulate(
        launch_of(
            "converts",
            x,
            root,
            logarithm,
            half,
            bfloat,
            roles=dict.fromkeys(("root", "logarithm", "half", "bfloat"), OUTPUT),
            variant=0,
        )
    )
    assert torch.equal(half, x.half().float()) and torch.equal(bfloat, x.bfloat16())
    torch.testing.assert_close((root, logarithm), (x.sqrt(), x.log()), equal_nan=True)


def test_code_is_generated_once_for_each_variant():
    def made(launch):
        (leaf,) = host.generate(launch).leaves.values()
        return leaf.path, leaf.path.stat().st_mtime_ns

    first = made(adds_one())
    assert made(adds_one(torch.randn(20, 64), torch.zeros(30, 64))) == first  # rows are dynamic
    others = adds_one(out=torch.zeros(8, 72)), adds_one(out=torch.zeros(8, 72), column=8)
    others += (adds_one(torch.randn(8, 64).half(), torch.zeros(8, 64).half()),)
    assert len({first, *map(made, others)}) == 4


def test_an_edited_kernel_is_generated_again(tmp_path, monkeypatch):
    source = Path(find_spec("support.miscompiled_kernels").origin).read_text()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    pool.close_all()
    leaves = []
    for term in ("1.5", "2.5"):
        (tmp_path / "edited.py").write_text(source.replace("pypto.add(tile, 1.0)", f"pypto.add(tile, {term})"))
        leaves += host.generate(
            adds_one()._replace(kernel=Kernel("edited:adds_one", adds_one().kernel.tensors))
        ).leaves.values()
    pool.close_all()
    assert "1.5" in leaves[0].source and "2.5" in leaves[1].source


@pytest.mark.emulator
def test_equal_leaves_are_compiled_once(monkeypatch):
    tensors = *torch.zeros(4, 32, 128), torch.zeros(32, 128).bfloat16()
    programs = [host.generate(launch_of("converts", *tensors, variant=variant)) for variant in (1, 2)]
    first = build.binaries(programs[0])
    assert build.binaries(programs[1]).leaves == first.leaves
    monkeypatch.setattr(build, "_clang", lambda *arguments, **named: pytest.fail("compiled again"))
    assert build.binaries(programs[0]) == first


@pytest.mark.emulator
def test_a_compiler_error_is_shown():
    launch = adds_one()
    with pytest.raises(pypto_moe.KernelError, match=r"(?s)could not compile.*no_such_intrinsic"):
        execution.run(damaged(host.generate(launch), r"TStore.*", "no_such_intrinsic();"), launch)


def fake_clang(folder, name, version):
    (folder / name).write_text(f"#!/bin/sh\necho 'clang version {version}.0.1'\n")
    (folder / name).chmod(0o755)


def test_an_old_clang_is_passed_over(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    fake_clang(tmp_path, "clang++", 13)
    assert "clang++ 14 or later" in requirements.missing() and "apt install clang" in requirements.missing()
    fake_clang(tmp_path, "clang++-15", 15)
    assert requirements.clang() == str(tmp_path / "clang++-15") and "clang" not in requirements.missing().replace(
        str(tmp_path), ""
    )


def test_where_the_headers_come_from(tmp_path, monkeypatch, jobs):
    (tmp_path / "cann/include/pto").mkdir(parents=True)
    (tmp_path / "cann/include/pto/pto-inst.hpp").touch()
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path / "cann"))
    monkeypatch.delenv("PTO_TILE_LIB_CODE_PATH", raising=False)
    assert requirements.header_folder() == tmp_path / "cann/include/pto"
    monkeypatch.setenv("PTO_TILE_LIB_CODE_PATH", str(tmp_path))
    with pytest.raises(pypto_moe.KernelError, match=r"PTO_TILE_LIB_CODE_PATH=.* holds none.*tilelang-ascend"):
        pypto_moe.gate(torch.ones(1, 8), torch.ones(1, 8))
    assert jobs == []


def test_asking_what_is_missing_imports_neither_torch_nor_pypto():
    code = f"import sys, {requirements.__name__} as r; r.missing(); print({{'torch', 'pypto'}} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def emulated_gate(*prefix, **environment):
    code = "import torch, pypto_moe; print(pypto_moe.gate(torch.ones(1, 8), torch.ones(1, 8)).sum().item())"
    environment = os.environ | {"PYPTO_MOE_CPU": "emulator"} | environment
    return subprocess.run([*prefix, sys.executable, "-c", code], env=environment, capture_output=True, text=True)


@pytest.mark.emulator
@pytest.mark.sweep
def test_a_cache_that_was_copied_to_another_path(tmp_path):
    assert emulated_gate().stdout == "8.0\n"
    shutil.copytree(
        cache_path() / "emulator", tmp_path / "emulator", ignore=shutil.ignore_patterns("*-code", "build-*")
    )
    done = emulated_gate(PYPTO_MOE_CACHE=str(tmp_path))
    assert done.stdout == "8.0\n", done.stderr


@pytest.mark.emulator
def test_under_a_limit_on_addresses():
    done = emulated_gate("sh", "-c", 'ulimit -v 8000000 && exec "$@"', "sh")
    assert done.stdout == "8.0\n", done.stderr
