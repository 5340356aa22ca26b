"""Finds a gated activation's options by evaluating it, since each family names and applies them in its own way."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

BEYOND_ANY_LIMIT = 2.0**20
TOLERANCE = 1e-3
PLAIN_SWIGLU = {"swiglu_limit": None, "swiglu_alpha": 1.0, "swiglu_beta": 0.0}


def tidy(measured: float | Tensor) -> float:
    """A constant of a model, without the rounding noise of its measurement."""
    return float(f"{round(float(measured), 5):.5g}") + 0.0  # the sum turns -0.0 into 0.0


def sample_points() -> Tensor:
    """From 1/16 to `BEYOND_ANY_LIMIT`, in both signs."""
    sizes = torch.logspace(-4, 20, 49, base=2, dtype=torch.float64, device="cpu")
    return torch.cat([-sizes, sizes])


def agree(actual: Tensor, expected: Tensor) -> bool:
    return torch.allclose(actual.double(), expected, rtol=TOLERANCE, atol=TOLERANCE / 100)


def swiglu_options(activation: Callable[[Tensor], Tensor]) -> dict[str, Any] | None:
    """The ops' `swiglu_*` keywords that reproduce `activation`, if any do. It maps rows of (gate, up) to [rows, 1]."""
    small = 0.25  # below any limit
    rows = torch.tensor([[small, 0], [small, small], [small, BEYOND_ANY_LIMIT]], dtype=torch.float64, device="cpu")
    at_zero, at_small, at_large = activation(rows).double().flatten()
    slope = (at_small - at_zero) / small  # gate * sigmoid(alpha * gate)
    alpha, beta = tidy((slope / small).logit() / small), tidy(at_zero / slope)
    limit = tidy((at_large - at_zero) / slope)

    is_limited = limit < BEYOND_ANY_LIMIT / 2
    rows = torch.cartesian_prod(sample_points(), sample_points())
    gate, up = rows.chunk(2, dim=1)
    if is_limited:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if not agree(activation(rows.clone()), gate * torch.sigmoid(alpha * gate) * (up + beta)):
        return None
    return {"swiglu_limit": limit if is_limited else None, "swiglu_alpha": alpha, "swiglu_beta": beta}
