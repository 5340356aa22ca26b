"""The routed experts of a transformers model, run where they are by `fused_experts`."""

import weakref
from typing import Any

import torch
from torch import Tensor

from pypto_moe.interfaces.model.activation import measure
from pypto_moe.interfaces.ops import checks
from pypto_moe.interfaces.ops.fused_experts import fused_experts
from pypto_moe.kernels.specs import ACTIVATIONS, Activation

# For each module, the settings that it had when it was examined, and the result.
_examined: "weakref.WeakKeyDictionary[Any, tuple[list[Any], Activation]]" = weakref.WeakKeyDictionary()


def activation_of(experts: Any) -> Activation:
    """That of a module that has transformers' `use_experts_implementation`."""
    function = getattr(experts, "act_fn", None)
    named = "" if function is None else f" ({getattr(function, '__name__', type(function).__name__)})"
    if experts.has_bias:
        what = "a bias"
    elif getattr(experts, "has_post_expert_norm", False):
        what = "a norm after each expert"
    elif not getattr(experts, "is_concatenated", True):
        what = "interleaved gate and up columns"
    elif learned := [name for name, _ in experts.named_parameters() if name.startswith("act_fn.")]:
        what = f"a learned activation ({learned[0]})"
    elif getattr(experts, "has_gate", True):
        if activation := measure(experts._apply_gate):
            return activation
        what = f"a gated activation{named} other than SwiGLU with a limit on its inputs"
    elif activation := measure(experts.act_fn, is_gated=False):
        return activation
    else:
        what = f"an ungated activation{named} other than GELU"
    raise ValueError(f"{type(experts).__name__} has {what}, which pypto-moe does not compute")


@torch.compiler.assume_constant_result
def _remembered_activation(experts: Any) -> tuple[tuple[str, Any], ...]:
    """As pairs, because torch.compile cannot look into a dict that it takes for a constant."""
    settings = [*experts.children(), *(value for value in vars(experts).values() if not isinstance(value, dict | set))]
    settings = [value if isinstance(value, int | float) else id(value) for value in settings]
    if experts not in _examined or _examined[experts][0] != settings:
        _examined[experts] = settings, activation_of(experts)
    return tuple(_examined[experts][1].keywords().items())


def experts_forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    activation = dict(_remembered_activation(experts))
    w13 = experts.gate_up_proj if ACTIVATIONS[activation["activation"]].is_gated else experts.up_proj
    w2 = experts.down_proj
    if w2.dtype not in checks.FLOAT16:
        raise TypeError(
            f'experts_implementation="pypto_moe" reads bf16 or fp16 weights in place, and {type(experts).__name__} '
            f"has {w2.dtype}. Load the model with dtype=torch.bfloat16."
        )
    if not experts.is_transposed:
        w13, w2 = w13.mT, w2.mT
    if getattr(experts, "_is_expert_parallel", False):  # another rank's expert has an id past the local ones
        top_k_index = top_k_index.masked_fill(top_k_index >= len(w2), -1)
    out = fused_experts(hidden_states.to(w2.dtype), w13, w2, top_k_weights, top_k_index, **activation)
    return out.to(hidden_states.dtype)


def register_transformers() -> None:
    """Make `experts_implementation="pypto_moe"` known to transformers."""
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register("pypto_moe", experts_forward)
