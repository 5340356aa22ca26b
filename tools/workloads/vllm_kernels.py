"""The kernels with which vLLM-Ascend does in one launch what takes torch_npu several, and the calls that get them."""

import contextlib
import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pypto_moe.interfaces.runtime import npu
from pypto_moe.interfaces.runtime.log import warn_once
from pypto_moe.interfaces.runtime.nz import fits_nz
from pypto_moe.kernels.specs import Activation
from pypto_moe.tools.workloads import stock_limits

SITU = "dequant_situ_quant"
GROUPED_SWIGLU = "grouped_matmul_swiglu_quant_weight_nz"
ACTIVATION = "the activation with its quantisation"


class Kernel(NamedTuple):
    name: str  # in torch.ops._C_ascend
    step: str
    is_usable: bool = True  # False where we know no way to call it for this chip or these weights


# A Triton kernel, for a gated shared expert that is whole on its rank.
GATE_AND_ADD = Kernel("shared_expert_gate_add", "the shared expert's gate with the last addition", is_usable=False)


def _call_utility(name: str) -> Any:
    """The result of a function in `vllm_ascend.utils`, or None where vLLM-Ascend is absent or broken."""
    try:
        if importlib.util.find_spec("vllm_ascend") is None:
            return None
        with contextlib.redirect_stdout(sys.stderr):  # vLLM logs to stdout, which would spoil `bench --json`
            return getattr(importlib.import_module("vllm_ascend.utils"), name)()
    except Exception as error:  # it imports vLLM, which can fail in many ways
        warn_once(f"vLLM-Ascend is installed, but its kernels do not load, so the stock ops run without them: {error}")
        return None


def announce() -> None:
    """Tell CANN where these kernels are. A server does so before it opens its device."""
    _call_utility("bootstrap_custom_op_env")


@functools.cache
def library() -> Any:
    return torch.ops._C_ascend if _call_utility("enable_custom_op") else None


def find(kernel: Kernel | None) -> Callable[..., Any] | None:
    """None too if the installed release lacks it."""
    return getattr(library(), kernel.name, None) if kernel and kernel.is_usable else None


def for_top_k(experts: int, groups: int, scoring: str, is_hashed: bool) -> Kernel | None:
    if (scoring == "sqrtsoftplus" or is_hashed) and not stock_limits.why_no_top_k(experts, groups):
        return Kernel("moe_gating_top_k_hash", "the top-k")
    return None


def _only_clamps(activation: Activation) -> bool:
    return activation == Activation(swiglu_limit=activation.swiglu_limit)


def _for_swiglu(activation: Activation, intermediate: int) -> Kernel | None:
    """None where torch_npu fuses it itself. On a 950, this kernel takes a limit but no alpha or beta."""
    if activation.name != "swiglu" or (activation == Activation() and stock_limits.has_fused_swiglu(intermediate)):
        return None
    return Kernel("npu_dequant_swiglu_quant", ACTIVATION, _only_clamps(activation) or not npu.chip().is_950)


def for_shared_expert(activation: Activation, w2: Tensor) -> Kernel | None:
    if w2.dtype == torch.int8:
        if activation.name == "situ":
            return Kernel(SITU, ACTIVATION, not npu.chip().is_950)
        return _for_swiglu(activation, len(w2)) if len(w2) >= 64 and len(w2) % 32 == 0 else None
    if w2.dtype != torch.float8_e4m3fn or activation.name == "gelu":
        return None
    if _only_clamps(activation):
        return Kernel("npu_swiglu_group_quant", ACTIVATION)
    return Kernel(f"{activation.name}_mx_quant", ACTIVATION, is_usable=False)


def for_routed_experts(activation: Activation, w13: Tensor) -> Kernel | None:
    if w13.dtype != torch.int8:
        return None
    if _only_clamps(activation) and w13.shape[2] <= 10240:
        is_usable = fits_nz(w13) and not npu.chip().is_950
        return Kernel(GROUPED_SWIGLU, "the routed experts' first matmul with its activation", is_usable)
    intermediate = w13.shape[2] // 2
    return _for_swiglu(activation, intermediate) if stock_limits.has_fused_swiglu(intermediate) else None
