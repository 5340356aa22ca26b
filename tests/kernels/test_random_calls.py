"""Calls that chance chose, run as generated code and compared with the reference. A test's number is its seed."""

import pytest
import torch

import pypto_moe
from pypto_moe import reference
from pypto_moe.tools.workloads import accuracy
from support import draws
from support.cases import assert_accurate
from support.emulation import as_generated_code

pytestmark = pytest.mark.emulator

IN_CI, IN_THE_SWEEP = len(draws.OPS), 500
OUTPUTS = ("topk_weights", "topk_ids", "ffn_res", "router_logits_out")


def error_of(actual, expected, tolerance):
    """A row of one or two values can cancel to almost nothing, so no row counts as smaller than a typical one."""
    got, wanted = actual.double(), expected.double()
    sizes = wanted.norm(dim=1)
    typical = sizes[sizes > 0].median() if sizes.any() else 0
    errors = (got - wanted).norm(dim=1) / torch.where(sizes > 0, sizes.clamp(min=typical), 1e-300)
    return accuracy.Error(errors.max().item(), tolerance)


def errors_of(call, actual):
    given = call.arguments
    outputs = () if call.op == "fused_experts" else OUTPUTS
    expected = getattr(reference, call.op)(**{name: value for name, value in given.items() if name not in outputs})
    if call.op == "select_experts":
        return accuracy.routing(given["router_logits"], given["e_score_correction_bias"], given, actual, expected)
    if call.op != "moe_fusion":
        is_fp8 = "w2" in given and given["w2"].dtype == draws.FP8 and given["quantize_activations"]
        tolerance = accuracy.FP8_TOLERANCE if is_fp8 else accuracy.FFN_TOLERANCE
        return {"out": error_of(actual, expected, tolerance if "w2" in given else accuracy.FP32_TOLERANCE)}
    logits = reference.gate(given["hidden_states"], given["gate_weight"])
    errors = accuracy.routing(logits, given["e_score_bias"], given, actual[:2], expected[:2])
    if given["router_logits_out"] is not None:
        errors["logits"] = error_of(given["router_logits_out"], logits, accuracy.FP32_TOLERANCE)
    if given["w2"] is not None:
        errors["ffn"] = error_of(actual[2], expected[2], accuracy.FFN_TOLERANCE)
    return errors


@pytest.mark.parametrize(
    "seed", [seed if seed < IN_CI else pytest.param(seed, marks=pytest.mark.sweep) for seed in range(IN_THE_SWEEP)]
)
def test_a_random_call(seed):
    call = draws.call_of(seed)
    print(call)
    with as_generated_code(call.nz):
        actual = getattr(pypto_moe, call.op)(**call.arguments)
    assert_accurate(errors_of(call, actual))
