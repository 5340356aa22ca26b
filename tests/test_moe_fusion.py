"""`moe_fusion` on an NPU, eagerly and in an NPUGraph, against torch_npu's ops and the reference."""

import pytest
import torch

import pypto_moe
from pypto_moe import reference
from support.golden import FFN_TOLERANCE, STOCK_FFN_TOLERANCE, assert_same_routes, int8_weight, row_error

GLM = {"top_k": 8, "renormalize": True, "topk_group": 1, "num_expert_group": 1, "routed_scaling_factor": 2.5}
DEEPSEEK = GLM | {"topk_group": 4, "num_expert_group": 8}


def make_inputs(num_tokens, hidden, num_experts, intermediate, dtype):
    w13, w13_scale = int8_weight(hidden, 2 * intermediate, scale_dtype=dtype)
    w2, w2_scale = int8_weight(intermediate, hidden, scale_dtype=dtype)
    return {
        "hidden_states": torch.randn(num_tokens, hidden).to(dtype),
        "gate_weight": torch.randn(num_experts, hidden) / hidden**0.5,
        "e_score_bias": (0.1 * torch.randn(num_experts)).bfloat16(),
        "w13": w13,
        "w13_scale": w13_scale,
        "w2": w2,
        "w2_scale": w2_scale,
    }


def to_device(on_host, device):
    inputs = {name: tensor.to(device) for name, tensor in on_host.items()}
    return inputs | {"w13": pypto_moe.to_nz(inputs["w13"]), "w2": pypto_moe.to_nz(inputs["w2"])}


def golden(torch_npu, routing, hidden_states, gate_weight, e_score_bias, w13, w13_scale, w2, w2_scale):
    """The six launches that `moe_fusion` replaces."""
    logits = torch.mm(hidden_states.float(), gate_weight.T)
    weights, ids, _ = torch_npu.npu_moe_gating_top_k(
        logits,
        k=routing["top_k"],
        bias=e_score_bias.float(),  # it must have the type of the logits
        k_group=routing["topk_group"],
        group_count=routing["num_expert_group"],
        group_select_mode=1,  # a group's score is the sum of its two best
        norm_type=1,  # sigmoid, which this op always renormalises
        routed_scaling_factor=routing["routed_scaling_factor"],
    )
    x, x_scale = torch_npu.npu_dynamic_quant(hidden_states)
    gate_up = torch_npu.npu_quant_matmul(x, w13, w13_scale.float(), output_dtype=torch.int32)  # not scaled yet
    inner, inner_scale = torch_npu.npu_dequant_swiglu_quant(
        gate_up, weight_scale=w13_scale.float(), activation_scale=x_scale, activate_left=True, quant_mode=1
    )
    shared = torch_npu.npu_quant_matmul(
        inner, w2, w2_scale.float(), pertoken_scale=inner_scale, output_dtype=hidden_states.dtype
    )
    return weights, ids, shared


def assert_close(actual, expected, on_host, routing, ffn_tolerance):
    """Each result is the routing weights, the expert ids and the shared expert's output."""
    logits = reference.gate(on_host["hidden_states"], on_host["gate_weight"])  # shows which experts are tied
    assert_same_routes(actual[:2], expected[:2], logits, on_host["e_score_bias"], routing)
    assert actual[2].dtype == expected[2].dtype
    assert row_error(actual[2], expected[2]) <= ffn_tolerance


@pytest.mark.soc("910", "950")
@pytest.mark.parametrize(
    ("num_tokens", "hidden", "num_experts", "intermediate", "routing", "dtype"),
    [
        pytest.param(35, 5120, 160, 192, GLM, torch.bfloat16, id="glm-4.5-tp8"),
        pytest.param(1026, 5120, 160, 192, GLM, torch.bfloat16, id="glm-4.5-tp8-prefill"),
        pytest.param(3, 5120, 160, 192, GLM, torch.float16, id="glm-4.5-tp8-fp16"),
    ],
)
def test_an_eager_call(torch_npu, chip_device, num_tokens, hidden, num_experts, intermediate, routing, dtype):
    on_host = make_inputs(num_tokens, hidden, num_experts, intermediate, dtype)
    inputs = to_device(on_host, chip_device)

    result = pypto_moe.moe_fusion(**inputs, **routing)

    assert_close(result, golden(torch_npu, routing, **inputs), on_host, routing, STOCK_FFN_TOLERANCE)
    assert_close(result, reference.moe_fusion(**on_host, **routing), on_host, routing, FFN_TOLERANCE)


@pytest.mark.soc("910", "950")
@pytest.mark.parametrize(
    ("num_tokens", "hidden", "num_experts", "intermediate", "routing"),
    [
        pytest.param(16, 5120, 160, 192, GLM, id="glm-4.5-tp8"),
        pytest.param(1, 5120, 160, 192, GLM, id="glm-4.5-tp8-one-token"),
        pytest.param(7, 7168, 256, 256, DEEPSEEK, id="deepseek-v3-tp8"),
    ],
)
def test_a_graph_replay(torch_npu, chip_device, num_tokens, hidden, num_experts, intermediate, routing):
    on_host = make_inputs(num_tokens, hidden, num_experts, intermediate, torch.bfloat16)
    inputs = to_device(on_host, chip_device)

    def layer(hidden_states):
        return pypto_moe.moe_fusion(**inputs | {"hidden_states": hidden_states}, **routing)

    pypto_moe.warmup(layer, inputs["hidden_states"], max_tokens=num_tokens, tokens=[num_tokens])  # compiles
    graph = torch_npu.npu.NPUGraph()
    with torch_npu.npu.graph(graph):
        result = layer(inputs["hidden_states"])

    # A graph keeps addresses, so a replay must see whatever we write into the captured tensors.
    new = make_inputs(num_tokens, hidden, num_experts, intermediate, torch.bfloat16)
    for name in ("hidden_states", "gate_weight", "e_score_bias", "w13_scale", "w2_scale"):
        on_host[name] = new[name]
        inputs[name].copy_(new[name])
    graph.replay()
    torch_npu.npu.synchronize()

    assert_close(result, golden(torch_npu, routing, **inputs), on_host, routing, STOCK_FFN_TOLERANCE)
    assert_close(result, reference.moe_fusion(**on_host, **routing), on_host, routing, FFN_TOLERANCE)
