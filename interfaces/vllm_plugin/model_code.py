"""How a model's own code asks for one launch in an MoE block. It imports nothing of vLLM."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

_ATTRIBUTE = "pypto_moe_launch"
_is_loading: ContextVar[bool] = ContextVar("is_loading", default=False)


class ModelCode(NamedTuple):
    """The arguments of `fuse_vllm_block`."""

    block: Module
    launch: Callable[..., tuple[Tensor, ...]]
    widen: bool

    @property
    def name(self) -> str:
        named: Any = self.launch if hasattr(self.launch, "__qualname__") else type(self.launch)
        return f"{named.__module__}.{named.__qualname__}"


def fuse_vllm_block(block: Module, launch: Callable[..., tuple[Tensor, ...]], *, widen: bool = True) -> None:
    """Have vLLM-Ascend call `launch` in place of the gate, the top-k and the shared expert of one MoE block.

    Call it in the model's `__init__`. The load then raises a ValueError if the server's settings do not allow it.

    Args:
        block: a module that holds a gate and vLLM's MoE layer, such as vLLM's `Glm4MoE`.
        launch: called as `launch(block, hidden_states, shared_expert, **keywords)`, and never traced. It returns what
            `moe_fusion_pto` does. `hidden_states` is [T, H]. `shared_expert` is the block's module, its widened copy,
            or None if there is none. Pass it and `keywords` on to `moe_fusion_pto`: they hold
            `routed_scaling_factor`, `topk_weights` and `mx_round_up`, which depend on the release and the batch.
        widen: whether a narrow W8A8 shared expert runs from a 16-bit copy in short batches.
    """
    if not isinstance(block, Module):
        raise TypeError(f"block must be a torch.nn.Module, got a {type(block).__name__}")
    if not callable(launch):
        raise TypeError(f"launch must be callable, got a {type(launch).__name__}")
    if not isinstance(widen, bool):
        raise TypeError(f"widen must be True or False, got {widen!r}")
    if not _is_loading.get():
        raise RuntimeError(
            "fuse_vllm_block must be called while a worker of vLLM-Ascend loads the model, and the entry point that "
            "registers the model must call pypto_moe.register_vllm(). If both hold, an earlier warning has the cause"
        )
    vars(block)[_ATTRIBUTE] = ModelCode(block, launch, widen)


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """Around a load after which we look for fused blocks. Those of any other load would stay stock unnoticed."""
    token = _is_loading.set(True)
    try:
        yield
    finally:
        _is_loading.reset(token)


def fused_blocks(model: Module) -> dict[str, ModelCode]:
    """By their names in the model."""
    return {name: vars(block)[_ATTRIBUTE] for name, block in model.named_modules() if _ATTRIBUTE in vars(block)}


def refusal(layers: str, reason: object) -> ValueError:
    """The model has asked for its launch, so the server stops where the plugin would fall back to the stock ops."""
    return ValueError(f"pypto-moe cannot serve {layers} with the model's own launch: {reason}")
