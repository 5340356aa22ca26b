"""Stands in for the torch_npu package, which does not import without CANN."""

import contextlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from unittest import mock

import torch

from harness import device, leaf_ops
from support import stand_in
from support.launcher import STREAM

calls = []  # the name of each stock op as it is called, and whether that was on a second stream


class Stream:
    """CPU ops finish in order, so there is nothing to wait for."""

    entered = []  # noqa: RUF012
    npu_stream = STREAM

    def record_event(self):
        return device.Event()

    def wait_event(self, event):
        pass

    def wait_stream(self, stream):
        pass


@contextlib.contextmanager
def _on(stream):
    Stream.entered.append(stream)
    try:
        yield
    finally:
        Stream.entered.pop()


def _recorded(name, op):
    def call(*args, **kwargs):
        calls.append((name, bool(Stream.entered)))
        return op(*args, **kwargs)

    return call


def module(name, **members):
    made = sys.modules[name] = ModuleType(name)
    vars(made).update(members, __spec__=ModuleSpec(name, None))
    return made


def unused(name):
    """A module that cannot be imported here, and of which no MoE block needs more than the names."""

    def member(attribute):
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        # Subclasses extend these two.
        return type(attribute, (), {"hf_to_vllm_mapper": mock.MagicMock(), "packed_modules_mapping": {}})

    module(name, __getattr__=member)


def install():
    torch.Tensor.npu = torch.Tensor.cpu
    vars(torch.accelerator).update(device.memory.functions(), empty_cache=lambda: None)
    torch.npu = SimpleNamespace(
        Event=device.Event,
        ExternalEvent=object,
        NPUGraph=device.Graph,
        Stream=Stream,
        config=SimpleNamespace(),
        current_device=lambda: "cpu",
        current_stream=Stream,
        device=contextlib.nullcontext,
        empty_cache=lambda: None,
        get_device_properties=lambda *_: SimpleNamespace(cube_core_num=24),
        get_soc_version=lambda: 220,
        graph=device.capturing,
        is_available=lambda: False,
        memory=SimpleNamespace(NPUPluggableAllocator=object),
        stream=_on,
        synchronize=device.synchronize,
        is_current_stream_capturing=lambda: bool(device.Clock.capturing),
        **device.memory.functions(),
    )
    ops = {name: getattr(torch.ops.npu_stand_in, name) for name in (s.partition("(")[0] for s in stand_in.SCHEMAS)}
    ops |= {op.__name__: op for op in leaf_ops.TORCH_NPU}
    module(
        "torch_npu",
        __version__=torch.__version__,
        _C=SimpleNamespace(_NPUTaskGroupHandle=object),
        npu=torch.npu,
        npu_fusion_attention=None,
        float4_e2m1fn_x2=296,
        float8_e8m0fnu=293,
        hifloat8=290,
        **{name: _recorded(name, op) for name, op in ops.items()} | {"get_npu_format": stand_in.get_npu_format},
    )
    module("torch_npu.op_plugin.atb._atb_ops", _register_atb_extensions=lambda: None)
    module("torch_npu.profiler", dynamic_profile=None)
    module("acl.rt", memcpy=None)
    torch.ops.npu.npu_clipped_swiglu = ops["npu_clipped_swiglu"]
    for op in leaf_ops.VLLM_ASCEND:
        setattr(torch.ops._C_ascend, op.__name__, _recorded(op.__name__, op))
    torch.ops._C_ascend.npu_moe_init_routing_custom = leaf_ops.npu_moe_init_routing_v2
