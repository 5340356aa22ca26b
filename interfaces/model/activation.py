"""Finds which of our activations a module computes by evaluating it, since each family names them in its own way."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pypto_moe.interfaces import reference
from pypto_moe.kernels.specs import ACTIVATIONS, Activation

Function = Callable[[Tensor], Tensor]  # from fp64 rows on the CPU, of (gate, up) or of one value, to [rows, 1]

BEYOND_ANY_LIMIT = 2.0**20
TOLERANCE = 1e-3


def tidy(measured: float | Tensor) -> float:
    """A constant of a model, without the rounding noise of its measurement."""
    short, value = round(float(measured), 3), float(measured)
    is_short = abs(value - short) <= 1e-4 * max(abs(short), 1)
    return (short if is_short else float(f"{value:.5g}")) + 0.0  # the sum turns -0.0 into 0.0


def _rows(*rows: list[float]) -> Tensor:
    return torch.tensor(rows, dtype=torch.float64, device="cpu")


def _swiglu_numbers(function: Function) -> dict[str, Any]:
    small = 0.25  # below any limit
    at_zero, at_small, at_large = function(_rows([small, 0], [small, small], [small, BEYOND_ANY_LIMIT])).double()
    slope = (at_small - at_zero) / small  # gate * sigmoid(alpha * gate)
    limit = tidy((at_large - at_zero) / slope)
    return {
        "swiglu_limit": limit if 0 < limit < BEYOND_ANY_LIMIT / 2 else None,
        "swiglu_alpha": tidy((slope / small).logit() / small),
        "swiglu_beta": tidy(at_zero / slope),
    }


def _situ_numbers(function: Function) -> dict[str, Any]:
    tiny = 2.0**-10  # where tanh is a straight line
    at_tiny, at_large = function(_rows([BEYOND_ANY_LIMIT, tiny], [BEYOND_ANY_LIMIT, BEYOND_ANY_LIMIT])).double()
    beta, linear_beta = tidy(at_tiny / tiny), tidy(at_large / at_tiny * tiny)
    return {
        "situ_beta": beta if 0 < beta < BEYOND_ANY_LIMIT else 1.0,
        "situ_linear_beta": linear_beta if 0 < linear_beta < BEYOND_ANY_LIMIT / 2 else None,
    }


# For each activation that has numbers, what they would be if the function were that activation.
NUMBERS: dict[str, Callable[[Function], dict[str, Any]]] = {"swiglu": _swiglu_numbers, "situ": _situ_numbers}


def measure(function: Function, is_gated: bool = True) -> Activation | None:
    """The activation that agrees with `function` from 1/16 to `BEYOND_ANY_LIMIT`, in both signs, if we have one."""
    sizes = torch.logspace(-4, 20, 49, base=2, dtype=torch.float64, device="cpu")
    points = torch.cat([-sizes, sizes])
    rows = torch.cartesian_prod(points, points) if is_gated else points[:, None]
    actual = function(rows.clone()).double()
    for name in (name for name, kind in ACTIVATIONS.items() if kind.is_gated == is_gated):
        candidate = Activation(name=name, **NUMBERS[name](function) if name in NUMBERS else {})
        if torch.allclose(actual, reference.activate(rows, candidate), rtol=TOLERANCE, atol=TOLERANCE / 100):
            return candidate
    return None
