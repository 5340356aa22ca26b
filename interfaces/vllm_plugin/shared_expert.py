"""Reads a stock shared expert as the arguments of our ops. Each call reads its own tensors."""

from typing import Any

import torch
from torch import Tensor

from pypto_moe.interfaces.model.activation import measure
from pypto_moe.interfaces.ops.moe_fusion_pto import shared_weights
from pypto_moe.interfaces.serving.trial import Unfit
from pypto_moe.interfaces.vllm_plugin.layer import Layer, first, swapped
from pypto_moe.kernels.specs import Activation

PROBE_WIDTH = 64  # an NPU's activation ops need aligned rows


def _scheme(linear: Any) -> Any:
    """What runs the product. Block FP8 becomes MXFP8 at the load, and then leaves that to a scheme inside its own."""
    method = getattr(linear, "quant_method", None)
    scheme = getattr(method, "quant_method", method)
    return getattr(scheme, "mxfp8_method", None) or scheme


def _linear_obstacle(linear: Any) -> str | None:
    scheme = type(_scheme(linear)).__name__
    dtype = getattr(getattr(linear, "weight", None), "dtype", None)
    # Only the schemes that quantise each token by its own maximum keep an fp32 copy of their scales.
    is_dynamic = dtype == torch.int8 and hasattr(linear, "weight_scale_fp32") and not hasattr(linear, "input_scale")
    is_mx = dtype == torch.float8_e4m3fn and getattr(linear, "weight_scale", torch.empty(0)).dim() == 3
    return first(
        {
            "its MXFP8 shards are padded": any(getattr(linear, "mxfp8_tp_padding", ())),
            f"it uses {scheme}, which is not W8A8_DYNAMIC, MXFP8 or 16-bit": not (is_dynamic or is_mx)
            and dtype not in (torch.bfloat16, torch.float16),
            "it has a bias": getattr(linear, "bias", None) is not None,
            "it runs an all-reduce of its own": getattr(linear, "reduce_results", False) and linear.tp_size > 1,
        }
    )


def _activation(layer: Layer) -> Activation:
    def on_device(rows: Tensor) -> Tensor:
        wide = rows.float().repeat_interleave(PROBE_WIDTH, dim=1).to(layer.config.device)
        return layer.shared.act_fn(wide)[:, :1].cpu()

    # In MXFP8, MiniMax-M3's activation also quantises its result, which would blur the measure.
    with swapped(vars(layer.shared.act_fn), "use_mx_quant", False):
        if activation := measure(on_device):
            return activation
    raise Unfit("its activation is none that we have")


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
        self.activation = _activation(layer)
        is_mx = module.down_proj.weight.dtype == torch.float8_e4m3fn
        self.mx_round_up = is_mx and bool(getattr(_scheme(module.down_proj), "dynamic_mx_quant_scale_alg", 0))

    def int8_shape(self) -> tuple[int, int] | None:
        """H and I, if it is W8A8."""
        down = self.module.down_proj.weight
        return (down.shape[1], down.shape[0]) if down.dtype == torch.int8 else None

    def weights(self) -> list[Any]:
        return shared_weights(self.module)

    def keywords(self) -> dict[str, Any]:
        gate_weight = None if self.gate is None else self.gate.weight
        return self.activation.keywords() | {"shared_gate_weight": gate_weight, "mx_round_up": self.mx_round_up}
