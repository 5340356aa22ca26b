"""The routed experts of a transformers model, run where they are by `fused_experts`."""

import functools
import importlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pypto_moe.interfaces.model.activation import measure
from pypto_moe.interfaces.ops import checks
from pypto_moe.interfaces.ops.fused_experts import fused_experts
from pypto_moe.interfaces.runtime.log import warn_once
from pypto_moe.kernels.specs import ACTIVATIONS, Activation

NAME = "pypto_moe"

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


def _warn_if_unused(model: Any) -> None:
    if not any(hasattr(module, "_apply_gate") for module in model.modules()):
        warn_once(
            f'experts_implementation="{NAME}" has no effect on this {model.config.model_type} model: none of its '
            "modules reads that setting, so it runs transformers' own code."
        )


def _checking_post_init(post_init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(post_init)
    def checked(model: Any) -> None:
        post_init(model)
        # A vision tower is a model too, and inherits the setting from one whose language model may well use it.
        if model.config._experts_implementation == NAME and (
            model.can_generate() or any(hasattr(module, "experts") for module in model.modules())
        ):
            _warn_if_unused(model)

    return checked


def _checking_setter(setter: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(setter)
    def checked(model: Any, experts_implementation: str | dict[str, str]) -> None:
        setter(model, experts_implementation)
        asked = experts_implementation
        if NAME in (asked.values() if isinstance(asked, dict) else [asked]):
            _warn_if_unused(model)

    return checked


@functools.cache
def _watch_models() -> None:
    """transformers accepts the setting for any model, and has no hook there. So we wrap the two places that take it."""
    base: Any = importlib.import_module("transformers").PreTrainedModel
    base.post_init = _checking_post_init(base.post_init)
    base.set_experts_implementation = _checking_setter(base.set_experts_implementation)


def register_transformers() -> None:
    """Make `experts_implementation="pypto_moe"` known to transformers. A model that ignores it logs a warning."""
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register(NAME, experts_forward)
    _watch_models()
