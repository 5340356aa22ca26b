"""A program that has PyPTO trace workloads on our NPU path. Its folder holds `workloads`, and gets `graphs`.

PyPTO's native launcher needs a chip. What takes its place here has each launch's own jit function trace its arguments.
"""

import multiprocessing
import os
import pickle
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pypto
import torch

from pypto_moe.interfaces.cpu import artifacts
from pypto_moe.interfaces.runtime import npu
from support import stand_in
from support.launcher import stand_ins

FOLDER = Path(os.environ["TILE_FWK_OUTPUT_DIR"])
REAL_COMPILE = pypto.frontend.parser.entry.JitCallableWrapper.compile
launched = {}


def native(kernel, stream, tensors, definitions):
    kernel.alloc(1)
    launched[len(launched)] = kernel, kernel.kwargs, tensors, definitions


def trace(number):
    kernel, kernel.kwargs, tensors, definitions = launched[number]
    kernel._host_options = {"compile_stage": pypto.CompStage.TENSOR_GRAPH}
    with pypto.options("jit_scope"):
        kernel._set_config_option()
        pypto.pypto_impl.DeviceInit()
        pypto.pypto_impl.OperatorBegin()
        REAL_COMPILE(kernel, tensors, definitions)
    ops = artifacts.traced_ops(FOLDER)
    artifacts.clear(FOLDER)
    return ops


def in_a_fork(number):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(trace, number).result()


if __name__ == "__main__":
    workloads, chip = pickle.loads((FOLDER / "workloads").read_bytes())
    torch_npu = stand_in.TorchNpu()
    npu.backend, npu.chip = lambda: torch_npu, lambda: chip
    torch.npu = SimpleNamespace(current_stream=lambda: SimpleNamespace(npu_stream=0))
    for replaced in stand_ins(native):
        setattr(*replaced)
    with torch_npu.capturing():
        for workload in workloads:
            workload.call(workload.arguments(values=False))
    (FOLDER / "graphs").write_bytes(pickle.dumps(list(map(in_a_fork, launched))))
