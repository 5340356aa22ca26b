"""What happens around PyPTO's compile of a variant for a chip."""

import logging
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import pypto_moe
from pypto_moe.interfaces.runtime.npu.ai_cpus import HCCL_MODE, SAME_CLUSTER
from pypto_moe.tools.workloads import WORKLOADS
from support.cases import SMALL

pytestmark = pytest.mark.any_pypto


def gate(tokens):
    pypto_moe.gate(torch.ones(tokens, 64), torch.ones(8, 64))


def test_each_compile_logs_one_line(launches, torch_npu, caplog):
    caplog.set_level(logging.INFO, "pypto_moe")
    gate(3)
    gate(4)
    with torch_npu.capturing():
        gate(4)
    eager, captured = caplog.messages
    assert re.search(r"compiled gate H=64 E=8 fp32 T<=64 in \d+\.\d s", eager)
    assert "T<=4 for graphs" in captured and "2 variants so far hold about 1.1 GB" in captured


@pytest.mark.parametrize("kind", WORKLOADS.values())
def test_an_empty_binary_is_an_error(launches, each_version, caplog, kind):
    caplog.set_level(logging.INFO, "pypto_moe")
    os.environ.pop("ASCEND_HOME_PATH", None)
    launches.binaries_are_empty, workload = True, kind(SMALL, 3)
    for _ in range(2):
        with pytest.raises(pypto_moe.KernelError, match="empty binary and launched nothing, since ASCEND_HOME_PATH"):
            workload.call(workload.arguments())
    assert launches == [] and caplog.messages == []


@pytest.mark.parametrize(
    ("given", "ranks", "advice"),
    [
        ({HCCL_MODE: "AIV"}, 2, []),
        ({}, 1, []),
        ({}, 2, [f"{HCCL_MODE}=AIV:"]),
        ({HCCL_MODE: "AI_CPU", SAME_CLUSTER: "true"}, 2, [f"{SAME_CLUSTER}=false:", f"{HCCL_MODE}=AIV:"]),
    ],
)
def test_the_ai_cpu_variables(launches, monkeypatch, caplog, given, ranks, advice):
    monkeypatch.setattr(
        os, "environ", {k: v for k, v in os.environ.items() if k not in (HCCL_MODE, SAME_CLUSTER)} | given
    )
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: ranks)
    gate(3)
    gate(300)
    assert (os.environ[SAME_CLUSTER], os.environ.get(HCCL_MODE)) == (
        given.get(SAME_CLUSTER, "false"),
        given.get(HCCL_MODE),
    )
    assert [record.getMessage().split()[2] for record in caplog.records if record.levelname == "WARNING"] == advice


PROGRAM = """
import os, pathlib, sys
from unittest import mock
import torch
from pypto_moe import KernelError, gate
from pypto_moe.interfaces.runtime import npu
from pypto_moe.interfaces.runtime.npu import compiles

def launch(kernel, *tensors, **options):
    if not compiles.started:
        kernel.compile(tensors, None)

def compile(kernel, *arguments):
    pathlib.Path(os.environ["TILE_FWK_OUTPUT_DIR"], "kernel.cpp").touch()
    if sys.argv[1] == "fails":
        raise IndexError("_Map_base::at")

sys.modules["torch_npu"] = mock.MagicMock(**{"get_npu_format.return_value": 2})
npu.holds, npu.chip = lambda tensor: True, lambda: npu.ASCEND_910
compiles.redirect_output()
with mock.patch.multiple("pypto.frontend.parser.entry.JitCallableWrapper", __call__=launch, compile=compile):
    try:
        gate(torch.ones(3, 64), torch.ones(8, 64))
    except KernelError as error:
        print(error)
"""


@pytest.mark.parametrize("outcome", ["fails", "works"])
def test_only_a_failed_compile_keeps_its_sources(tmp_path, outcome):
    variables = {name: value for name, value in os.environ.items() if name not in ("TILE_FWK_OUTPUT_DIR", "PYPTO_HOME")}
    variables |= {"PYPTO_MOE_CACHE": str(tmp_path), "ASCEND_PROCESS_LOG_PATH": str(tmp_path / "log"), "PATH": ""}
    done = subprocess.run([sys.executable, "-c", PROGRAM, outcome], env=variables, capture_output=True, text=True)
    sources = list(Path(tmp_path).rglob("kernel.cpp"))
    assert done.returncode == 0 and len(sources) == (outcome == "fails"), done.stderr
    for source in sources:
        for text in ("_Map_base::at", str(source.parent), str(tmp_path / "log"), "bisheng and ld.lld", "warmup"):
            assert text in done.stdout
