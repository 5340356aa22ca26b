"""The NPU path, down to the call of PyPTO's native launcher. CPU tensors pose as the device's."""

import os
from types import SimpleNamespace

import pytest
import torch

from pypto_moe.interfaces.runtime import npu
from pypto_moe.interfaces.runtime.log import warn_once
from pypto_moe.interfaces.runtime.npu import compiles, launcher, reservations, variants
from pypto_moe.kernels import releases
from pypto_moe.kernels.releases import Release
from support.launcher import STREAM, Launcher


@pytest.fixture
def launches(torch_npu, monkeypatch):
    compiles.redirect_output()
    import pypto
    from pypto.frontend.parser.entry import JitCallableWrapper

    import pypto_moe.kernels.jit  # noqa: F401  it must see the true release, before a test poses as another

    native = Launcher(torch_npu)
    monkeypatch.setattr(pypto.pypto_impl, "LaunchKernelTorch", native)
    monkeypatch.setattr(pypto.pypto_impl, "KernelModule", lambda kernel: object())
    monkeypatch.setattr(JitCallableWrapper, "_kernel_module_cache", {})  # or those objects would outlive the test
    monkeypatch.setattr(JitCallableWrapper, "alloc", staticmethod(lambda size: 0))
    monkeypatch.setattr(
        torch, "npu", SimpleNamespace(current_stream=lambda: SimpleNamespace(npu_stream=STREAM)), raising=False
    )
    monkeypatch.setattr(npu, "holds", lambda tensor: True)
    monkeypatch.setattr(launcher, "_device_in_use", None)
    monkeypatch.setattr(JitCallableWrapper, "compile", lambda kernel, tensors, definitions: None)
    monkeypatch.setattr(compiles, "seconds", [])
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
