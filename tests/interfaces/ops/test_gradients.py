"""A forward pass works in any grad mode, and a backward pass that reaches an op raises."""

import pytest
import torch

import pypto_moe
from pypto_moe.interfaces.runtime import dispatch
from pypto_moe.tools.workloads import WORKLOADS, MoeFusion
from support.cases import SMALL, as_tuple, assert_identical
from support.hf_models import small_model

REFUSAL = r"pypto_moe\.\w+ has no gradient: .* for inference"


@pytest.fixture
def no_launches():
    with dispatch.intercept(lambda launch: None):
        yield


def test_results_are_the_same_in_every_grad_mode(device):
    workload = MoeFusion(SMALL, 5)
    arguments = workload.to_device(workload.arguments(), device)
    expected = workload.call(arguments)
    arguments["gate_weight"].requires_grad_()
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            assert_identical(workload.call(arguments), expected)


@pytest.mark.usefixtures("no_launches")
@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("kind", WORKLOADS.values())
def test_each_float_result_refuses_a_backward_pass(kind, backend):
    torch.compiler.reset()
    op, arguments = getattr(pypto_moe, kind.op), kind(SMALL, 5).arguments()
    source = next(value for value in arguments.values() if torch.is_tensor(value) and value.is_floating_point())
    source.requires_grad_()
    call = (
        torch.compile(lambda: op(**arguments), backend=backend, fullgraph=True) if backend else lambda: op(**arguments)
    )
    for place, result in enumerate(as_tuple(call())):
        if result.is_floating_point():
            with pytest.raises(RuntimeError, match=REFUSAL):
                (source.sum() + as_tuple(call())[place].sum()).backward()


@pytest.mark.usefixtures("no_launches")
def test_an_output_of_the_callers_refuses_too():
    logits, whole = torch.zeros(5, 16, requires_grad=True), torch.zeros(5, 3)
    for buffer in (torch.zeros(5, 2), whole[:, :2]):
        for _ in range(2):
            assert pypto_moe.select_experts(logits, 2, True, topk_weights=buffer)[0] is buffer
        with pytest.raises(RuntimeError, match=REFUSAL):
            buffer.sum().backward()
    with torch.inference_mode():
        made_for_inference = torch.zeros(5, 2)
    for buffer in (torch.zeros(5, 3).split(2, 1)[0], torch.zeros(5, 2, requires_grad=True), made_for_inference):
        weights, _ = pypto_moe.select_experts(logits, 2, True, topk_weights=buffer)
        assert weights.data_ptr() == buffer.data_ptr() or buffer.is_inference()
        with pytest.raises(RuntimeError, match=REFUSAL):
            weights.sum().backward()


@pytest.mark.usefixtures("no_launches")
@pytest.mark.parametrize("swaps", [False, True])
def test_a_model_cannot_be_trained_by_mistake(swaps):
    pypto_moe.register_transformers()
    model, ids = small_model("glm4_moe").bfloat16().requires_grad_(), torch.randint(64, (1, 3))
    if swaps:
        model.model.layers[-1].mlp = pypto_moe.MoELayer.from_transformers(model.model.layers[-1].mlp)
    else:
        model.set_experts_implementation("pypto_moe")
    loss = model(ids, labels=ids).loss
    with pytest.raises(RuntimeError, match=REFUSAL):
        loss.backward()
