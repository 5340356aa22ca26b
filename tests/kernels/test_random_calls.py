"""Calls that chance chose, run as generated code and compared with the reference. A test's number is its seed."""

import pytest
import torch

import pypto_moe
from pypto_moe import reference
from pypto_moe.interfaces.model.comparison import ranking
from pypto_moe.interfaces.ops.formats import has_mx
from pypto_moe.interfaces.runtime.npu import schedules
from pypto_moe.kernels.chips import ASCEND_910, ASCEND_950
from pypto_moe.kernels.specs import Routing, usual_group_score
from pypto_moe.tools.workloads import accuracy
from support import draws
from support.cases import assert_accurate
from support.emulation import as_generated_code

pytestmark = pytest.mark.emulator

OUTPUTS = ("topk_weights", "topk_ids", "ffn_res", "router_logits_out")


def error_of(actual, expected, tolerance):
    """A row of one or two values can cancel to almost nothing, so no row counts as smaller than a typical one."""
    got, wanted = actual.double(), expected.double()
    sizes = wanted.norm(dim=1)
    typical = sizes[sizes > 0].median() if sizes.any() else 0
    errors = (got - wanted).norm(dim=1) / torch.where(sizes > 0, sizes.clamp(min=typical), 1e-300)
    return accuracy.Error(errors.max().item(), tolerance)


def clear_of_ties(given):
    """[T, 1]: whether rounding cannot change a token's experts."""
    if "tid2eid" in given:
        return torch.tensor(True)
    bias, groups = given["e_score_correction_bias"], given["num_expert_group"]
    score = given["group_score"] or usual_group_score(bias is not None)
    routing = Routing(
        top_k=given["top_k"],
        scoring=given["scoring_func"],
        groups=groups,
        kept_groups=given["topk_group"],
        group_score=score,
    )
    return ranking(reference.gate(given["hidden_states"], given["gate_weight"]), bias, routing)[1][:, None]


def errors_of(call, actual):
    given = call.arguments
    outputs = () if call.op == "fused_experts" else OUTPUTS
    expected = getattr(reference, call.op)(**{name: value for name, value in given.items() if name not in outputs})
    if call.op == "select_experts":
        return accuracy.routing(given["router_logits"], given["e_score_correction_bias"], given, actual, expected)
    is_fp8 = given.get("w2") is not None and given["w2"].dtype == draws.FP8 and given.get("quantize_activations", True)
    tolerance = accuracy.FP8_TOLERANCE if is_fp8 else accuracy.FFN_TOLERANCE
    if call.op == "moe_layer":
        clear = clear_of_ties(given)
        return {"out": error_of(actual.where(clear, 0), expected.where(clear, 0), tolerance)}
    if call.op != "moe_fusion":
        return {"out": error_of(actual, expected, tolerance if "w2" in given else accuracy.FP32_TOLERANCE)}
    logits = reference.gate(given["hidden_states"], given["gate_weight"])
    errors = accuracy.routing(logits, given["e_score_bias"], given, actual[:2], expected[:2])
    if given["router_logits_out"] is not None:
        errors["logits"] = error_of(given["router_logits_out"], logits, accuracy.FP32_TOLERANCE)
    if given["w2"] is not None:
        errors["ffn"] = error_of(actual[2], expected[2], tolerance)
    return errors


def assert_right(call, chip):
    print(call)
    with as_generated_code(call.nz, chip), schedules.as_captured(not call.is_eager):
        actual = getattr(pypto_moe, call.op)(**call.arguments)
    assert_accurate(errors_of(call, actual))


def seeds(in_the_sweep, *in_ci):
    """A 910 gets the seeds from 0, and a 950 those from 1,000."""
    for chip, first, count in zip((ASCEND_910, ASCEND_950), (0, 1000), in_ci, strict=True):
        for seed in range(first, first + in_the_sweep):
            yield pytest.param(chip, seed, marks=() if seed < first + count else pytest.mark.sweep, id=f"{chip}-{seed}")


@pytest.mark.parametrize(("chip", "seed"), list(seeds(500, len(draws.OPS), 4)))
def test_a_random_call(chip, seed):
    assert_right(draws.call_of(seed, has_mx(chip)), chip)


@pytest.mark.parametrize(("chip", "seed"), list(seeds(40, 2, 0)))
def test_a_random_router_in_strips(chip, seed):
    assert_right(draws.call_in_strips(seed), chip)


@pytest.mark.parametrize(("chip", "seed"), list(seeds(100, 3, 1)))
def test_a_random_layer(chip, seed):
    assert_right(draws.call_of_a_layer(seed), chip)
