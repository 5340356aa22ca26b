"""The NPU path, down to the call of PyPTO's native launcher. CPU tensors pose as the device's."""

from types import SimpleNamespace

import pytest
import torch

from pypto_moe.interfaces.runtime import npu, reservations, schedules, variants
from support.launcher import STREAM, Launcher


@pytest.fixture
def launches(torch_npu, monkeypatch):
    npu._redirect_output()
    import pypto
    from pypto.frontend.parser.entry import JitCallableWrapper

    launcher = Launcher(torch_npu)
    monkeypatch.setattr(pypto.pypto_impl, "LaunchKernelTorch", launcher)
    monkeypatch.setattr(pypto.pypto_impl, "KernelModule", lambda kernel: object())
    monkeypatch.setattr(JitCallableWrapper, "_kernel_module_cache", {})  # or those objects would outlive the test
    monkeypatch.setattr(JitCallableWrapper, "alloc", staticmethod(lambda size: 0))
    monkeypatch.setattr(
        torch, "npu", SimpleNamespace(current_stream=lambda: SimpleNamespace(npu_stream=STREAM)), raising=False
    )
    monkeypatch.setattr(npu, "holds", lambda tensor: True)
    monkeypatch.setattr(npu, "_device_in_use", None)
    monkeypatch.setattr(schedules, "_kept", {})
    monkeypatch.setattr(reservations, "_reservations", {})
    variants.scheduled.cache_clear()
    yield launcher
    variants.scheduled.cache_clear()


@pytest.fixture
def cann_9(monkeypatch):
    """The launch path and the launcher's books as from CANN 9.1, whichever PyPTO is installed."""
    monkeypatch.setattr(variants, "is_cann_9", lambda: True)


@pytest.fixture(params=["0.2.0", "CANN 9"])
def each_version(request, monkeypatch):
    monkeypatch.setattr(variants, "is_cann_9", lambda: request.param == "CANN 9")
