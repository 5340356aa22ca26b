"""Inputs that have broken other MoE kernels, with the right values."""

from types import SimpleNamespace

import pytest
import torch

import pypto_moe
from pypto_moe.interfaces.runtime import dispatch
from pypto_moe.tools.workloads import MoeFusion, SharedExpert
from support.cases import DECODE, SMALL, as_tuple, assert_identical, tokens_and_shared_expert
from support.models import changed


@pytest.fixture(params=["select_experts", "moe_fusion"])
def route(request, device):
    """Routes one token with the given logits."""

    def run(logits, top_k, renormalize, topk_group=None, groups=None, bias=None, **keywords):
        bias = None if bias is None else bias.to(device)
        if request.param == "select_experts":
            result = pypto_moe.select_experts(
                logits[None].to(device), top_k, renormalize, topk_group, groups, bias, **keywords
            )
        else:
            x, *ffn = tokens_and_shared_expert(SMALL, 1, device)
            first = torch.eye(SMALL.hidden)[:1]
            gate_weight = (logits[:, None] * first).to(device)
            result = pypto_moe.moe_fusion(
                gate_weight, first.to(x), top_k, renormalize, topk_group, groups, bias, *ffn, **keywords
            )
        return result[0][0].tolist(), result[1][0].tolist()

    return run


def logit(*scores):
    return torch.tensor(scores).logit()


@pytest.mark.parametrize(
    ("bias", "group_score", "first_id"),
    [(torch.zeros(8), None, 4), (torch.zeros(8), "max", 0), (None, None, 0), (None, "top2_sum", 4)],
)
def test_group_score(route, bias, group_score, first_id):
    _, ids = route(logit(0.9, 0.11, 0.1, 0.1, 0.6, 0.55, 0.1, 0.1), 2, False, 1, 2, bias, group_score=group_score)
    assert ids == [first_id, first_id + 1]


def test_excluded_experts_lose_to_negative_choices(route):
    weights, ids = route(logit(0.9, 0.8, 0.1, 0.1, 0.2, 0.2, 0.1, 0.1), 2, False, 1, 2, torch.full((8,), -1.0))
    assert ids == [0, 1]
    assert weights == pytest.approx([0.9, 0.8])


def test_tied_groups_keep_only_as_many_as_asked(route):
    _, ids = route(logit(0.9, 0.1, 0.9, 0.1, 0.9, 0.1), 2, False, 1, 3)
    assert ids in ([0, 1], [2, 3], [4, 5])


@pytest.mark.parametrize(("second", "first_id"), [(0.6, 4), (0.3, 0)])
def test_among_many_groups_a_repeated_best_score_counts_twice(route, second, first_id):
    logits = logit(0.9, 0.2, 0.1, 0.1, 0.6, second, *[0.1] * 58)
    assert sorted(route(logits, 2, False, 1, 16, torch.zeros(64))[1]) == [first_id, first_id + 1]


def test_factor_applies_once(route):
    assert route(torch.ones(8), 2, True, routed_scaling_factor=2.5)[0] == pytest.approx([1.25, 1.25])


@pytest.mark.parametrize("top_k", [2, 3])
def test_renormalize_off(route, top_k):
    assert route(torch.zeros(8), top_k, False)[0] == pytest.approx([0.5] * top_k)


def test_vanishing_scores_give_finite_weights(route):
    assert route(torch.full((8,), -200.0), 2, True)[0] == [0, 0]


def test_softmax_of_large_logits(route):
    weights, ids = route(torch.tensor([0.0, 500, 500 - 1.0986123, 0]), 2, False, scoring_func="softmax")
    assert (weights, ids) == (pytest.approx([0.75, 0.25], rel=1e-4), [1, 2])


def test_fp32_bias_is_not_narrowed(route):
    assert route(torch.zeros(8), 2, False, bias=10 + torch.tensor([0, 1, 7, 3, 2, 6, 4, 5]) * 1e-4)[1] == [2, 5]


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("kind", DECODE)
def test_a_bad_row_harms_no_other(device, kind, poison):
    workload = kind(SMALL, 7)
    arguments = workload.to_device(workload.arguments(), device)
    clean = as_tuple(workload.call(arguments))
    arguments.get("hidden_states", arguments.get("router_logits"))[3] = poison
    result = as_tuple(workload.call(arguments))
    others = [0, 1, 2, 4, 5, 6]
    assert_identical(tuple(t[others] for t in result), tuple(t[others] for t in clean))
    for ids in (t for t in result if t.dtype == torch.int32):
        assert len(set(ids[3].tolist()) & set(range(SMALL.experts))) == SMALL.top_k


@pytest.mark.parametrize("kind", [SharedExpert, MoeFusion])
def test_zero_and_tiny_rows(device, kind):
    workload = kind(SMALL, 3)
    arguments = workload.arguments()
    arguments["hidden_states"][:2] = 0
    arguments["hidden_states"][1, 5] = 1e-38
    result = as_tuple(workload.call(workload.to_device(arguments, device)))[-1].cpu()
    assert result.isfinite().all() and not result[0].any() and result[2].any()


def test_an_ffn_row_is_the_same_in_any_batch(device):
    workload = MoeFusion(SMALL, 300)
    arguments = workload.to_device(workload.arguments(), device)
    whole = workload.call(arguments)[2]
    ffn = [arguments[name] for name in ("w13", "w13_scale", "w2", "w2_scale")]
    for rows in (slice(299, 300), slice(5, 22), slice(100, 170)):
        assert_identical(pypto_moe.ffn_shared_expert_quant(arguments["hidden_states"][rows], *ffn), whole[rows])


@pytest.mark.parametrize("kind", DECODE)
def test_empty_batch_launches_nothing(device, kind):
    workload = kind(SMALL, 1)
    arguments = workload.to_device(workload.arguments(), device)
    full = as_tuple(workload.call(arguments))
    name = "hidden_states" if "hidden_states" in arguments else "router_logits"
    with dispatch.intercept(lambda launch: pytest.fail("launched")):
        empty = as_tuple(workload.call(arguments | {name: arguments[name][:0]}))
    assert_identical(empty, tuple(t[:0] for t in full))


@pytest.mark.parametrize("kind", DECODE)
def test_strided_activations(device, kind):
    workload = kind(SMALL, 5)
    arguments = workload.to_device(workload.arguments(), device)
    name = "hidden_states" if "hidden_states" in arguments else "router_logits"
    strided = arguments[name].repeat_interleave(2, dim=1)[:, ::2]
    assert_identical(workload.call(arguments | {name: strided}), workload.call(arguments))


@pytest.mark.parametrize("tokens", [1, 20])
def test_topk_outputs_may_be_column_slices(device, tokens):
    logits = torch.randn(tokens, 32).to(device)
    weights, ids = torch.full((tokens, 7), 9.0).to(device), torch.full((tokens, 6), 99, dtype=torch.int32).to(device)
    expected_weights, expected_ids = weights.clone(), ids.clone()
    expected_weights[:, 3:], expected_ids[:, :4] = pypto_moe.select_experts(logits, 4, True)
    pypto_moe.select_experts(logits, 4, True, topk_weights=weights[:, 3:], topk_ids=ids[:, :4])
    assert_identical((weights, ids), (expected_weights, expected_ids))


def test_moe_fusion_pto_reads_the_layers(device):
    workload = MoeFusion(SMALL, 5)
    a = workload.to_device(workload.arguments(), device)
    gate_layer = SimpleNamespace(weight=torch.nn.Parameter(a["gate_weight"]))
    share_layer = SimpleNamespace(
        gate_up_proj=SimpleNamespace(weight=a["w13"], weight_scale=a["w13_scale"][:, None]),
        down_proj=SimpleNamespace(weight=a["w2"], weight_scale=a["w2_scale"]),
    )
    call = gate_layer, a["hidden_states"], share_layer, 4, True, 2, 4, a["e_score_bias"]
    result = pypto_moe.moe_fusion_pto(*call, routed_scaling_factor=2.5)
    assert_identical(result, workload.call(a))
    assert torch.equal(result[1], pypto_moe.reference.moe_fusion_pto(*call)[1])
    with pytest.raises(TypeError, match=r"share_layer must have gate_up_proj\.weight"):
        pypto_moe.moe_fusion_pto(gate_layer, a["hidden_states"], gate_layer, 4, True)


@pytest.mark.parametrize("form", ["out by in", "in by out", "no shared expert"])
def test_moe_fusion_pto_takes_what_moe_fusion_takes(device, form):
    workload = MoeFusion(changed(SMALL, gated_shared=True), 5, quant="none", transposed=form == "out by in")
    a = workload.to_device(workload.arguments(), device, nz=False)
    up, down = (SimpleNamespace(weight=a[name].T if workload.transposed else a[name]) for name in ("w13", "w2"))
    layer = SimpleNamespace(
        gate_up_proj=up, down_proj=down, expert_gate=SimpleNamespace(weight=a["shared_gate_weight"])
    )
    if form == "no shared expert":
        layer, a = None, a | dict.fromkeys(("w13", "w2", "shared_gate_weight"))
    call = SimpleNamespace(weight=a["gate_weight"]), a["hidden_states"], layer, 4, True, 2, 4, a["e_score_bias"]
    assert_identical(pypto_moe.moe_fusion_pto(*call, routed_scaling_factor=2.5), workload.call(a))
    assert_identical(pypto_moe.reference.moe_fusion_pto(*call)[2], pypto_moe.reference.moe_fusion(**a)[2])


@pytest.mark.parametrize("biased", ["gate_layer", "gate_up_proj", "down_proj", "expert_gate"])
def test_moe_fusion_pto_refuses_a_bias(biased):
    sizes = {"gate_layer": (8, 4), "gate_up_proj": (8, 6), "down_proj": (3, 8), "expert_gate": (8, 1)}
    layers = SimpleNamespace(**{name: torch.nn.Linear(*size, bias=name == biased) for name, size in sizes.items()})
    with pytest.raises(ValueError, match=rf"{biased}\.bias must be None"):
        pypto_moe.moe_fusion_pto(layers.gate_layer, torch.ones(1, 8).half(), layers, 2, True)


def test_an_axis_of_size_1_may_have_any_stride(device):
    table = torch.arange(7, device=device)[None].T
    ids = torch.tensor([[5, 0, 0]], device=device)[:, 0]
    assert (
        pypto_moe.select_experts(torch.ones(1, 8, device=device), 1, True, tid2eid=table, input_ids=ids)[1].item() == 5
    )
    x, w = (torch.ones(shape, dtype=torch.int8, device=device) for shape in ((1, 32), (1, 32, 32)))
    one = torch.ones(1, 3, dtype=torch.int64, device=device)[:, 0]
    out = pypto_moe.grouped_matmul_finalize_routing(x, w, one, row_index=one, output_bs=2)
    assert out.tolist() == [[0] * 32, [32] * 32]
