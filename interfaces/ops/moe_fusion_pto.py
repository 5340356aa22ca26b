"""`moe_fusion_pto`: `moe_fusion` on the weights of vLLM's modules."""

from typing import Any

from torch import Tensor

from pypto_moe.interfaces.ops.arguments import documented
from pypto_moe.interfaces.ops.formats import has_scales
from pypto_moe.interfaces.ops.moe_fusion import moe_fusion


def _weight(name: str, linear: Any) -> Tensor:
    if not isinstance(getattr(linear, "weight", None), Tensor):
        raise TypeError(f"{name} must have a weight, got a {type(linear).__name__} without one")
    if getattr(linear, "bias", None) is not None:
        raise ValueError(f"{name}.bias must be None, since moe_fusion adds no bias to a matmul, got a tensor")
    return linear.weight


def shared_weights(layer: Any) -> list[Any]:
    """w13, its scale, w2 and its scale."""
    for name in ("gate_up_proj", "down_proj"):
        if not hasattr(layer, name):
            raise TypeError(f"share_layer must have {name}.weight, got a {type(layer).__name__} without it")
    up, down = (
        _weight("share_layer.gate_up_proj", layer.gate_up_proj),
        _weight("share_layer.down_proj", layer.down_proj),
    )
    if has_scales(up):
        scales: list[Any] = [getattr(linear, "weight_scale", None) for linear in (layer.gate_up_proj, layer.down_proj)]
        if scales[0] is None or scales[1] is None:
            raise TypeError(f"share_layer must have a weight_scale in gate_up_proj and down_proj, which are {up.dtype}")
        up_scale, down_scale = (scale if scale.dim() == 3 else scale.flatten() for scale in scales)  # MX has three axes
        return [up, up_scale, down, down_scale]
    # vLLM-Ascend turns int8 weights to [in, out] and leaves these as [out, in]. No pair of shapes fits both readings.
    is_out_by_in = down.dim() == 2 and up.shape == (2 * down.shape[1], down.shape[0])
    return [up.mT, None, down.mT, None] if is_out_by_in else [up, None, down, None]


@documented(
    gate_layer="a module whose `weight` [E, H] is the `gate_weight` of `moe_fusion`.",
    share_layer="""the shared expert's module, or None. The `weight` of its `gate_up_proj` is `w13` [H, 2I], and that of
        its `down_proj` is `w2` [I, H]. int8 and MXFP8 weights have those shapes, and a `weight_scale` beside them.
        16-bit weights may also both be transposed. If the module has an `expert_gate`, the weight of that is the
        `shared_gate_weight`.""",
    keywords="passed on to `moe_fusion`: its output buffers and its keyword-only arguments.",
)
def moe_fusion_pto(
    gate_layer: Any,
    hidden_states: Tensor,
    share_layer: Any,
    top_k: int,
    renormalize: bool,
    topk_group: int | None = None,
    num_expert_group: int | None = None,
    e_score_correction_bias: Tensor | None = None,
    **keywords: Any,
) -> tuple[Tensor, Tensor, Any]:
    """`moe_fusion` with the weights of vLLM's gate and shared-expert modules.

    The positional arguments are those of PyPTO's GLM-4.5 examples. A module with a `bias` is refused.

    Returns:
        `(topk_weights, topk_ids, ffn_res)`, as `moe_fusion` does.
    """
    gate_weight = _weight("gate_layer", gate_layer)
    shared: list[Any] = [None] * 4 if share_layer is None else shared_weights(share_layer)
    if (shared_gate := getattr(share_layer, "expert_gate", None)) is not None:
        keywords = {"shared_gate_weight": _weight("share_layer.expert_gate", shared_gate)} | keywords
    routing = top_k, renormalize, topk_group, num_expert_group, e_score_correction_bias
    return moe_fusion(gate_weight, hidden_states, *routing, *shared, **keywords)
