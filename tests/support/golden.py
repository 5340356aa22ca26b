"""What the four golden test files share. Their tolerances are those of `pypto-moe verify`."""

import torch

from pypto_moe.interfaces.model.comparison import row_error as row_error  # the relative L2 error of the worst row
from pypto_moe.tools.workloads import accuracy
from pypto_moe.tools.workloads.accuracy import FFN_TOLERANCE as FFN_TOLERANCE
from pypto_moe.tools.workloads.accuracy import FP32_TOLERANCE as FP32_TOLERANCE
from pypto_moe.tools.workloads.accuracy import STOCK_FFN_TOLERANCE as STOCK_FFN_TOLERANCE

INT8_SPREAD = 74  # the standard deviation of a uniform int8


def int8_weight(inputs, outputs, scale_dtype):
    """A weight [in, out] and its scale [out], which keep a unit spread. The scales differ, so a wrong one shows."""
    weight = torch.randint(-127, 128, (inputs, outputs), dtype=torch.int8)
    return weight, ((torch.rand(outputs) + 0.5) / (INT8_SPREAD * inputs**0.5)).to(scale_dtype)


def assert_same_routes(actual, expected, logits, bias, routing):
    """Two pairs of weights and ids name the same experts, with weights within FP32_TOLERANCE. Ours are best first.

    A token's experts may differ only where `logits` and `bias` leave a tie. `routing` has the op's keywords.
    """
    assert [tensor.dtype for tensor in actual] == [torch.float32, torch.int32]
    options = {"scoring_func": "sigmoid", "num_expert_group": None, "topk_group": None} | routing
    errors = accuracy.routing(logits.cpu(), None if bias is None else bias.cpu(), options, actual, expected)
    assert not (failures := accuracy.failures(errors)), failures
