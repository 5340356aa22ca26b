"""Comparing two results row by row, and the rows in which rounding may fairly choose other experts."""

import math

import torch
from torch import Tensor

from pypto_moe.interfaces import reference
from pypto_moe.kernels.specs import Routing

TIE = 1e-5  # choices that are relatively closer than this may rank either way


def row_errors(actual: Tensor, expected: Tensor, least_size: float | Tensor = 1e-300) -> Tensor:
    """The relative L2 error of each row, in fp64 on the CPU. A NaN counts as infinite.

    No row counts as smaller than `least_size`. By default, a row that should be zero must be exactly zero.
    """
    if actual.shape != expected.shape:
        raise ValueError(f"result has shape {list(actual.shape)}, reference has {list(expected.shape)}")
    got, wanted = actual.detach().cpu().double(), expected.detach().cpu().double()
    errors = (got - wanted).norm(dim=-1) / wanted.norm(dim=-1).clamp(min=least_size)
    return errors.nan_to_num(nan=math.inf, posinf=math.inf)


def row_error(actual: Tensor, expected: Tensor, least_size: float | Tensor = 1e-300) -> float:
    """That of the worst row."""
    errors = row_errors(actual, expected, least_size)
    return errors.max().item() if errors.numel() else 0.0


def _has_gap(values: Tensor, kept: int) -> Tensor:
    padded = torch.nn.functional.pad(values, (0, 1), value=-math.inf)
    last, following = padded.topk(kept + 1).values[:, -2:].unbind(1)
    return last - following > TIE * last.abs() + 1e-30


def ranking(logits: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
    """The values that experts are ranked by, and for each token whether its experts are clear of any tie."""
    _, choice, groups = reference.routing_choices(
        logits, bias, routing.kept_groups, routing.groups, routing.scoring, routing.group_score
    )
    return choice, _has_gap(choice, routing.top_k) & (groups is None or _has_gap(groups, routing.kept_groups))
