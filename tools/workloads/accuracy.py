"""How far a result may be from its reference. Each figure is that of the worst row."""

from typing import Any, NamedTuple

from torch import Tensor

from pypto_moe.interfaces.model.comparison import TIE, ranking, row_error
from pypto_moe.kernels.specs import Routing, usual_group_score

FP32_TOLERANCE = 1e-4  # fp32 sums in another order
FFN_TOLERANCE = 1e-2  # an activation on a rounding boundary moves by one int8 step
FP8_TOLERANCE = 2e-2  # the same with one e4m3 step, which is up to an eighth of the value
STOCK_FFN_TOLERANCE = 3.5e-2  # torch_npu multiplies by the scale's inverse (1.5%) and keeps bf16 between ops (2%)


class Error(NamedTuple):
    value: float
    tolerance: float

    @property
    def ok(self) -> bool:
        return self.value <= self.tolerance  # False for NaN


Accuracy = dict[str, Error]


def failures(accuracy: Accuracy) -> list[str]:
    return [f"{name} error {e.value:.3g} exceeds {e.tolerance:g}" for name, e in accuracy.items() if not e.ok]


def fp32_error(actual: Tensor, expected: Tensor) -> Error:
    return Error(row_error(actual, expected), FP32_TOLERANCE)


def ffn_error(actual: Tensor, expected: Tensor, is_fp8: bool = False) -> Error:
    return Error(row_error(actual, expected), FP8_TOLERANCE if is_fp8 else FFN_TOLERANCE)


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
    spec = Routing(
        top_k=ids.shape[1],
        scoring=options["scoring_func"],
        groups=options["num_expert_group"] or 1,
        kept_groups=options["topk_group"] or 1,
        group_score=options.get("group_score") or usual_group_score(bias is not None),
    )
    choice, clear = ranking(logits, bias, spec)

    got, wanted = ids.sort(), wanted_ids.sort()
    valid = (got.values.diff() > 0).all(1) & (got.values[:, 0] >= 0) & (got.values[:, -1] < choice.shape[1])
    chosen = choice.gather(1, ids.clamp(0, choice.shape[1] - 1))
    in_order = (chosen.diff() <= TIE * chosen[:, 1:].abs()).all(1)
    same = (got.values == wanted.values).all(1)
    wrong = ~valid | (clear & ~(same & in_order))
    weights_error = fp32_error(weights.gather(1, got.indices)[same], wanted_weights.gather(1, wanted.indices)[same])
    return {"ids": Error(int(wrong.sum()), 0), "weights": weights_error}
