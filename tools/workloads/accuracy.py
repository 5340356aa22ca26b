"""How far a result may be from its reference. Each figure is that of the worst row."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from pypto_moe import reference

FP32_TOLERANCE = 1e-4  # fp32 sums in another order
FFN_TOLERANCE = 1e-2  # an activation on a rounding boundary moves by one int8 step
FP8_TOLERANCE = 2e-2  # the same with one e4m3 step, which is up to an eighth of the value
STOCK_FFN_TOLERANCE = 3.5e-2  # torch_npu multiplies by the scale's inverse (1.5%) and keeps bf16 between ops (2%)
TIE = 1e-5  # choices closer than this may rank either way


class Error(NamedTuple):
    value: float
    tolerance: float

    @property
    def ok(self) -> bool:
        return self.value <= self.tolerance  # False for NaN


Accuracy = dict[str, Error]


def failures(accuracy: Accuracy) -> list[str]:
    return [f"{name} error {e.value:.3g} exceeds {e.tolerance:g}" for name, e in accuracy.items() if not e.ok]


def row_error(actual: Tensor, expected: Tensor) -> float:
    """Relative L2 error of the worst row. A row that should be zero must be exactly zero."""
    if actual.shape != expected.shape:
        raise ValueError(f"result has shape {list(actual.shape)}, reference has {list(expected.shape)}")
    got, wanted = actual.detach().cpu().double(), expected.detach().cpu().double()
    errors = (got - wanted).norm(dim=-1) / wanted.norm(dim=-1).clamp(min=1e-300)
    return errors.max().item() if errors.numel() else 0.0


def fp32_error(actual: Tensor, expected: Tensor) -> Error:
    return Error(row_error(actual, expected), FP32_TOLERANCE)


def ffn_error(actual: Tensor, expected: Tensor) -> Error:
    return Error(row_error(actual, expected), FFN_TOLERANCE)


def _clear_gap(values: Tensor, kept: int) -> Tensor:
    if kept == values.shape[1]:
        return torch.ones(len(values), dtype=torch.bool)
    best = values.topk(kept + 1).values
    return best[:, -2] - best[:, -1] > TIE * best[:, -2].abs()


def routing(
    logits: Tensor,
    bias: Tensor | None,
    options: dict[str, Any],
    actual: tuple[Tensor, Tensor],
    expected: tuple[Tensor, Tensor],
) -> Accuracy:
    """Ids must be distinct, valid, best first and, outside ties, the expected set. "ids" counts wrong rows."""
    (weights, ids), (wanted_weights, wanted_ids) = ((w.cpu(), i.cpu().long()) for w, i in (actual, expected))
    if options.get("tid2eid") is not None:
        return {"ids": Error(int((ids != wanted_ids).any(1).sum()), 0), "weights": fp32_error(weights, wanted_weights)}
    kept_groups, scoring = options["topk_group"], options["scoring_func"]
    _, choice, groups = reference.routing_choices(
        logits, bias, kept_groups, options["num_expert_group"], scoring, options.get("group_score")
    )
    clear = _clear_gap(choice, ids.shape[1]) & (groups is None or _clear_gap(groups, kept_groups))

    got, wanted = ids.sort(), wanted_ids.sort()
    valid = (got.values.diff() > 0).all(1) & (got.values[:, 0] >= 0) & (got.values[:, -1] < choice.shape[1])
    chosen = choice.gather(1, ids.clamp(0, choice.shape[1] - 1))
    in_order = (chosen.diff() <= TIE * chosen[:, 1:].abs()).all(1)
    same = (got.values == wanted.values).all(1)
    wrong = ~valid | (clear & ~(same & in_order))
    weights_error = fp32_error(weights.gather(1, got.indices)[same], wanted_weights.gather(1, wanted.indices)[same])
    return {"ids": Error(int(wrong.sum()), 0), "weights": weights_error}
