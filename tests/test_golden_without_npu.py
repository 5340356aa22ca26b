"""The golden tests need an NPU. Here their bodies run at small sizes, on the interpreter and the stand-in."""

import contextlib
import inspect
import re

import pytest
import torch

from pypto_moe import reference
from pypto_moe.interfaces.cpu import host
from pypto_moe.kernels.catalog import OUTPUT
from support import stand_in
from support.cases import as_tuple
from support.golden_cases import GOLDEN_CASES

SMALL_SIZES = {"num_tokens": 5, "hidden": 128, "intermediate": 64}
KERNEL_OUTPUTS = {
    "gate": ["router_logits"],
    "select_experts": ["topk_weights", "topk_ids"],
    "ffn_shared_expert_quant": ["ffn_res"],
    "moe_fusion": ["topk_weights", "topk_ids", "ffn_res"],
}


def spoil(tensor, by):
    """Make the last row wrong: one id, or each value by this fraction."""
    if tensor.is_floating_point():
        row = tensor[-1:].view(-1)
        row[0::2] *= 1 + by
        row[1::2] *= 1 - by  # so that renormalising does not undo it
    else:
        tensor[-1, -1] ^= 1


def spoiling(function, position):
    """`function`, with one of its results wrong by more than any tolerance."""

    def spoiled(*arguments, **keywords):
        result = function(*arguments, **keywords)
        spoil(as_tuple(result)[position], by=0.2)
        return result

    return spoiled


class Kernels:
    """Interprets the launches of a test's first run. Later runs have the same seed, and get the same results."""

    def __init__(self):
        self.interpret, self.results, self.position, self.wrong_output = host.interpret, [], 0, None

    def __call__(self, launch, *arguments):
        outputs = launch.having(OUTPUT)
        if self.position == len(self.results):
            self.interpret(launch, *arguments)
            self.results.append({name: output.clone() for name, output in outputs.items()})
        for name, output in outputs.items():
            output.copy_(self.results[self.position][name])
        self.position += 1
        if self.wrong_output:  # by twice the tolerance against the reference
            wrong = outputs[self.wrong_output]
            spoil(wrong, by=2e-4 if wrong.dtype == torch.float32 else 2e-2)


@pytest.mark.parametrize("name", GOLDEN_CASES)
def test_it_passes_and_each_planted_fault_fails_it(torch_npu, monkeypatch, name):
    case, kernels = GOLDEN_CASES[name], Kernels()
    monkeypatch.delenv("PYPTO_MOE_CPU", raising=False)
    monkeypatch.setattr(host, "interpret", kernels)

    def run():
        torch.manual_seed(0)
        kernels.position = 0
        case.run({"torch_npu": torch_npu, "chip_device": torch.device("cpu")}, **SMALL_SIZES)

    def assert_fails_with(owner, attribute, value):
        with monkeypatch.context() as patch, contextlib.suppress(AssertionError):
            patch.setattr(owner, attribute, value)
            run()
            pytest.fail(f"{name} passes with {attribute} = {value}")

    run()
    for position, output in enumerate(KERNEL_OUTPUTS[case.op]):
        assert_fails_with(kernels, "wrong_output", output)
        assert_fails_with(reference, case.op, spoiling(getattr(reference, case.op), position))

    source = inspect.getsource(inspect.getmodule(case.body) if case.op == "moe_fusion" else case.body)
    goldens = [(torch, "mm")] * ("torch.mm(" in source)
    goldens += [(torch_npu, op) for op in sorted(set(re.findall(r"torch_npu\.(npu_\w+)\(", source)))]
    assert goldens
    for owner, op in goldens:
        assert_fails_with(owner, op, spoiling(getattr(owner, op), -1 if op.endswith("_quant") else 0))

    if "graph" in name:  # a replay that gives the results of the inputs that were captured
        assert_fails_with(stand_in.Graph, "append", lambda graph, launch: kernels.interpret(launch))
    run()  # so each failure above came from its fault


ROWS, INT8 = torch.ones(2, 128), torch.ones(128, 128, dtype=torch.int8)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("op", "arguments", "keywords", "wanted"),
    [
        ("npu_dynamic_quant", [ROWS], {}, "fp16 or bf16"),
        ("npu_swiglu", [INT8], {}, "fp32, fp16 or bf16"),
        ("npu_quant_matmul", [ROWS, INT8, ROWS[0]], {}, "one quantised type"),
        ("npu_quant_matmul", [INT8, INT8, ROWS[:1]], {}, "a scale"),
        ("npu_quant_matmul", [INT8, INT8, ROWS[0]], {"pertoken_scale": ROWS[0].half()}, "an fp32 pertoken_scale"),
        ("npu_dequant_swiglu_quant", [ROWS], {}, "an int32 or bf16 matrix"),
        ("npu_dequant_swiglu_quant", [ROWS.int()], {"weight_scale": ROWS[0]}, "two fp32 scales"),
        ("npu_moe_gating_top_k", [ROWS, 2], {"bias": ROWS[0].bfloat16()}, "the type of x"),
        ("npu_moe_gating_top_k", [ROWS, 2], {"group_count": 64}, "more than 2 experts"),
        ("npu_moe_gating_top_k", [ROWS, 17], {"group_count": 8}, "experts of the kept groups"),
    ],
)
def test_the_stand_in_refuses_what_torch_npu_does(torch_npu, op, arguments, keywords, wanted):
    with pytest.raises(RuntimeError, match=f"{op} takes .*{wanted}"):
        getattr(torch_npu, op)(*arguments, **keywords)
