"""A launch that is longer than all before it must not free their table."""

import pytest
import torch

import pypto_moe
from pypto_moe.interfaces.runtime.npu import reservations
from pypto_moe.kernels.tiling.problem import EAGER_EXPERT_BUCKETS, MAX_TOKENS
from pypto_moe.tools.workloads import FusedExperts
from support.cases import SMALL
from support.models import changed

pytestmark = [pytest.mark.usefixtures("cann_9"), pytest.mark.quick]

W = torch.zeros(2, 32, 32, dtype=torch.int8)


def grouped(rows, w=W):
    x = torch.empty(rows, 32, dtype=torch.int8)
    return pypto_moe.grouped_matmul_finalize_routing(x, w, torch.tensor([1, 1]), group_list_type=0)


@pytest.mark.parametrize(("experts", "top_k"), [(32, 4), (256, 32)])
def test_growing_batches_of_routed_experts(launches, experts, top_k):
    model = changed(SMALL, hidden=32, intermediate=32, experts=experts, top_k=top_k)
    for tokens in (1, 2, 4, 5, 100, 256, 257, 1024, 1025, 2048, 5000):
        workload = FusedExperts(model, tokens)
        workload.call(workload.arguments(values=False))
    assert launches.freed_in_use == []
    assert sum(compiled.table_rows > 0 for compiled in launches.compiled.values()) == len(EAGER_EXPERT_BUCKETS)


def products(launches):
    """Without the plan, which has no table."""
    return [launch for launch in launches if "x" in launch.named]


def test_growing_batches_of_the_grouped_matmul(launches):
    lengths = [*range(1, MAX_TOKENS, 997), MAX_TOKENS, 8]
    for rows in lengths:
        grouped(rows)
    assert launches.freed_in_use == [] and len(launches.compiled) <= 1 + 3  # the plan compiles once
    assert [len(launch.named["x"]) for launch in products(launches)] == lengths


def test_each_layout_of_a_weight_has_its_own_table(launches):
    for w, rows in ((W, 8), (nz := pypto_moe.to_nz(W), 8), (nz, 4000), (W, 4000)):
        grouped(rows, w)
    assert launches.freed_in_use == []


def test_a_short_call_reserves_little(launches):
    grouped(576)
    assert [compiled.table_rows for compiled in launches.compiled.values()] == [0, reservations.MIN_ROWS]


def test_the_grouped_matmul_does_not_compile_after_warmup(launches):
    pypto_moe.warmup(lambda x: grouped(4 * len(x)), torch.empty(0, 8), max_tokens=16384)
    grouped(4 * 16384)
    assert launches.freed_in_use == [] and len(launches.compiled) == 2


def test_a_table_that_pypto_refuses_is_asked_for_smaller(launches):
    launches.most_table_rows = 1500
    for rows in (100, 1000, 1400):
        grouped(rows)
    with pytest.raises(pypto_moe.KernelError, match="excessive memory"):
        grouped(1600)
    grouped(1400)
    assert launches.freed_in_use == [] and len(products(launches)) == 4


def test_no_overlong_tensor_goes_to_a_launcher_that_cannot_be_stopped(launches, monkeypatch):
    import pypto

    lengths = []
    monkeypatch.setattr(
        pypto.pypto_impl, "LaunchKernelTorch", lambda kernel, stream, tensors, _: lengths.append(tensors[-1].shape[0])
    )
    with pytest.raises(pypto_moe.KernelError, match="table cannot be reserved"):
        grouped(8)
    assert lengths[1:] == [8]  # after the plan
