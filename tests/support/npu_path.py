"""The NPU path, down to the call of PyPTO's native launcher. CPU tensors pose as the device's."""

import os
from types import SimpleNamespace

import pytest
import torch

from pypto_moe.interfaces.runtime.log import warn_once
from pypto_moe.interfaces.runtime.npu import compiles, launcher, reservations, variants
from pypto_moe.kernels import releases
from pypto_moe.kernels.releases import Release
from support.launcher import STREAM, Launcher, stand_ins


@pytest.fixture
def launches(torch_npu, monkeypatch):
    compiles.redirect_output()
    import pypto_moe.kernels.jit  # noqa: F401  it must see the true release, before a test poses as another

    native = Launcher(torch_npu)
    for stand_in in stand_ins(native):
        monkeypatch.setattr(*stand_in)
    monkeypatch.setattr(
        torch, "npu", SimpleNamespace(current_stream=lambda: SimpleNamespace(npu_stream=STREAM)), raising=False
    )
    monkeypatch.setattr(launcher, "_device_in_use", None)
    monkeypatch.setattr(compiles, "seconds", [])
    monkeypatch.setattr(compiles, "_keeps_files", False)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    warn_once.cache_clear()
    monkeypatch.setattr(reservations, "_reservations", {})
    variants.scheduled.cache_clear()
    yield native
    variants.scheduled.cache_clear()


@pytest.fixture
def cann_9(launches, monkeypatch):
    """The launch path and the launcher's books as from CANN 9.1, whichever PyPTO is installed."""
    monkeypatch.setattr(releases, "installed", lambda: Release.CANN_9_1)


@pytest.fixture(params=[Release.WHEEL, Release.CANN_9_1, Release.UNTRIED], ids=lambda release: release.name)
def each_version(launches, request, monkeypatch):
    monkeypatch.setattr(releases, "installed", lambda: request.param)
