"""Judging a stock module by what it makes of a few tokens."""

import torch
from torch import Tensor

from pypto_moe.interfaces.model.comparison import row_error
from pypto_moe.interfaces.serving.trial import Unfit
from pypto_moe.interfaces.vllm_plugin.layer import Layer

ROUNDING = 2**-6  # a few steps of bf16


def random_tokens(layer: Layer, tokens: int, width: int, seed: int = 0) -> Tensor:
    """The same on every rank, in the layer's type and on its device."""
    x = torch.randn(tokens, width, generator=torch.Generator().manual_seed(seed), device="cpu")
    return x.to(layer.config.device, layer.config.in_dtype)


def probe_tokens(layer: Layer, width: int) -> Tensor:
    """From tiny to large, so that neither a bias nor a clamp can hide."""
    x = random_tokens(layer, 8, width)
    return x * torch.logspace(-2, 1.5, len(x), device="cpu").to(x)[:, None]


def require_close(stock: Tensor, formula: Tensor, reason: str) -> None:
    if stock.shape != formula.shape or row_error(stock, formula) > ROUNDING:
        raise Unfit(reason)
