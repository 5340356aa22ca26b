"""What a transformers model expects of its MoE block, beside the hidden states."""

import collections
from typing import Any, NoReturn

import torch
from torch import Tensor


class Unsavable:
    """As a module's `_tied_weights_keys`, it stops `save_pretrained`, which lists them before it writes any weights."""

    def keys(self) -> NoReturn:
        raise ValueError(
            "save_pretrained cannot save a model that holds a MoELayer, because from_pretrained would not read its "
            'packed weights. Save the model before the swap, or use experts_implementation="pypto_moe".'
        )


def _report(x: Tensor, *, results: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    return results


def hollow_router(router: torch.nn.Module) -> torch.nn.Module:
    """A module of the router's class that holds nothing, and returns the logits, weights and ids that it is given.

    transformers records `output_router_logits` with forward hooks, which it puts on each module of that class.
    """
    hollow = object.__new__(type(router))
    torch.nn.Module.__init__(hollow)
    vars(hollow).update(forward=_report, extra_repr=str, _is_hf_initialized=True)
    for name in ("_forward_hooks", "_forward_hooks_with_kwargs"):  # a model hooks its modules only once
        setattr(hollow, name, collections.OrderedDict(getattr(router, name)))
    return hollow


def result_ranks(result: Any) -> tuple[int, int] | None:
    """For a block that returns its hidden states with its router logits, the number of axes of each."""
    return (result[0].dim(), result[1].dim()) if isinstance(result, tuple) else None


def with_rank(rows: Tensor, rank: int, hidden_states: Tensor) -> Tensor:
    """[T, n] as one vector, as it is, or with the leading axes of `hidden_states`."""
    return rows.view({1: (rows.numel(),), 2: rows.shape}.get(rank, (*hidden_states.shape[:-1], rows.shape[1])))
