"""A tuning table can keep a kernel's weights out of the L2 cache, from PyPTO 9.1 on."""

import pytest
import torch

from pypto_moe.interfaces.cpu import host
from pypto_moe.interfaces.runtime import dispatch
from pypto_moe.kernels import releases
from pypto_moe.kernels.chips import ASCEND_910
from pypto_moe.kernels.releases import Release
from pypto_moe.kernels.tiling.table import Scheduling
from pypto_moe.tools.workloads import MoeFusion, SelectExperts
from support.cases import SMALL


def under_the_policy(launch):
    return launch._replace(choice=launch.choice._replace(scheduling=Scheduling(none_cacheable=1)))


@pytest.mark.any_pypto
@pytest.mark.parametrize("release", Release)
def test_only_a_table_asks_for_it_and_only_from_9_1(monkeypatch, release):
    (launch,), (unweighted,) = (kind(SMALL, 3).launches(ASCEND_910) for kind in (MoeFusion, SelectExperts))
    monkeypatch.setattr(releases, "installed", lambda: release)
    assert launch.keywords["none_cacheable"] is False
    assert under_the_policy(launch).keywords["none_cacheable"] is (release is not Release.WHEEL)
    assert "none_cacheable" not in under_the_policy(unweighted).keywords


@pytest.mark.emulator
def test_it_does_not_change_the_result():
    workload = MoeFusion(SMALL, 3)
    results = []
    for change in (under_the_policy, lambda launch: launch):
        with dispatch.intercept(lambda launch, change=change: host.emulate(change(launch))):
            results.append(workload.call(workload.arguments()))
    assert all(map(torch.equal, *results))
