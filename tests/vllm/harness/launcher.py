"""Sends each launch through our NPU launcher and PyPTO's front end, as far as PyPTO's native launcher."""

from types import SimpleNamespace

from pypto_moe.interfaces.runtime import npu
from pypto_moe.interfaces.runtime.launch import load_kernel
from pypto_moe.interfaces.runtime.npu import compiles, launcher
from pypto_moe.kernels.catalog import GATE
from support.launcher import Launcher, stand_ins

compiles.redirect_output()
load_kernel(GATE)  # imports PyPTO as a first launch does
native = Launcher(SimpleNamespace(outside_torch=0, current=[]))
for owner, name, value in stand_ins(native):
    setattr(owner, name, value)


def send(launch):
    """The tensors that reach the device, by name."""
    launcher.run(launch)
    arrived = native.pop()
    assert arrived.kernel.__name__ == launch.kernel.name and not native.freed_in_use
    return arrived.named


def forget_chip():
    npu.chip.cache_clear()
