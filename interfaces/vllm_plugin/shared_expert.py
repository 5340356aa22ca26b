"""Reads a stock shared expert as the arguments of our ops. Each call reads its own tensors, so no copy is kept."""

import math
from typing import Any

import torch
from torch import Tensor

from pypto_moe.interfaces.vllm_plugin.layer import Layer, first
from pypto_moe.interfaces.vllm_plugin.probing import Unfit, probe_tokens, require_close


def _matrix(linear: Any) -> tuple[Tensor, Tensor | None]:
    """The [in, out] weight and its scale. The loader has turned an int8 weight, and not a 16-bit one."""
    weight = linear.weight
    return (weight, linear.weight_scale) if weight.dtype == torch.int8 else (weight.mT, None)


def _linear_obstacle(linear: Any) -> str | None:
    method = getattr(linear, "quant_method", None)
    scheme = type(getattr(method, "quant_method", method)).__name__
    dtype = getattr(getattr(linear, "weight", None), "dtype", None)
    # Only the schemes that quantise each token by its own maximum keep an fp32 copy of their scales.
    is_dynamic = dtype == torch.int8 and hasattr(linear, "weight_scale_fp32") and not hasattr(linear, "input_scale")
    return first(
        {
            f"it uses {scheme}, which is neither W8A8_DYNAMIC nor 16-bit": not is_dynamic
            and dtype not in (torch.bfloat16, torch.float16),
            "it has a bias": getattr(linear, "bias", None) is not None,
            "it runs an all-reduce of its own": getattr(linear, "reduce_results", False) and linear.tp_size > 1,
        }
    )


def _swiglu(layer: Layer) -> dict[str, Any]:
    """The numbers that the activation holds, provided that it is SwiGLU with them."""
    activation = layer.shared.act_fn
    limit = getattr(activation, "swiglu_limit", None) or getattr(activation, "limit", None) or None
    alpha, beta = getattr(activation, "alpha", 1.0), getattr(activation, "beta", 0.0)
    x, bound = probe_tokens(layer, 256), limit or math.inf
    gate, up = x.float().chunk(2, dim=1)
    gate, up = gate.clamp(max=bound), up.clamp(-bound, bound)
    require_close(activation(x), gate * torch.sigmoid(alpha * gate) * (up + beta), "its activation is not SwiGLU")
    return {"swiglu_limit": limit, "swiglu_alpha": alpha, "swiglu_beta": beta}


class SharedExpert:
    def __init__(self, layer: Layer) -> None:
        """Raises Unfit unless our kernels compute the same."""
        self.module = module = layer.shared
        if not all(hasattr(module, name) for name in ("gate_up_proj", "act_fn", "down_proj")):
            raise Unfit("it is not a gate_up_proj, an act_fn and a down_proj")
        self.gate = getattr(module, "expert_gate", None)
        linears = filter(None, (module.gate_up_proj, module.down_proj, self.gate))
        if reason := first(layer.shared_obstacles()) or next(filter(None, map(_linear_obstacle, linears)), None):
            raise Unfit(reason)
        self.swiglu = _swiglu(layer)

    def weights(self) -> tuple[Any, ...]:
        """w13, its scale, w2 and its scale."""
        return *_matrix(self.module.gate_up_proj), *_matrix(self.module.down_proj)

    def keywords(self) -> dict[str, Any]:
        return self.swiglu | {"shared_gate_weight": None if self.gate is None else self.gate.weight}
