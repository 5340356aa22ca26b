"""The CPU tools check the kernel that a chip gets, though a worker has only a pickled copy of each launch."""

import os
import pickle
import subprocess
import sys

import pytest

from pypto_moe.interfaces.cpu import host, toolchain
from pypto_moe.kernels.chips import ASCEND_910, ASCEND_950
from pypto_moe.tools.workloads import WORKLOADS, FusedExperts
from support.models import model_of

MODEL = model_of(hidden=128, experts=4, top_k=2, intermediate=64)


def every_op_and_format(chip):
    """A 950 differs only in its fp8 formats."""
    for kind in WORKLOADS.values():
        for quant in (quant for quant in kind.quants_for(chip) if chip is ASCEND_910 or quant.endswith("fp8")):
            each_path = kind is FusedExperts and "smooth" not in quant
            yield from (kind(MODEL, tokens, quant=quant) for tokens in ((3, 7, 70) if each_path else (7,)))


def described(ops):
    """Without the places in our source, and the numbers that PyPTO gives to tensors."""
    return [
        (op.opcode, [(x.dtype, x.shape, x.is_nz, x.is_partial) for x in (*op.inputs, *op.outputs)], op.attributes)
        for op in ops
    ]


@pytest.mark.parametrize("chip", [ASCEND_910, ASCEND_950], ids=str)
def test_a_worker_traces_what_the_npu_path_traces(chip, tmp_path):
    workloads = list(every_op_and_format(chip))
    (tmp_path / "workloads").write_bytes(pickle.dumps((workloads, chip)))
    path = [str(toolchain.pypto_for_950())] * chip.is_950 + sys.path
    variables = dict.fromkeys(("TILE_FWK_OUTPUT_DIR", "ASCEND_PROCESS_LOG_PATH", "PYPTO_HOME"), str(tmp_path))
    variables |= {"PYTHONPATH": os.pathsep.join(path), "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-m", "support.traced_for_npu"], env=os.environ | variables, check=True)
    launches = [(workload, launch) for workload in workloads for launch in workload.launches(chip)]
    for (workload, launch), ops in zip(launches, pickle.loads((tmp_path / "graphs").read_bytes()), strict=True):
        is_same = described(host.graph(launch, chip, nz=False).ops) == described(ops)
        assert ops and is_same, f"{launch.kernel} in {workload}"
