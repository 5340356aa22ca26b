import functools

import pytest
import torch

import pypto_moe
from pypto_moe.interfaces.cpu import host, splitting
from pypto_moe.interfaces.model.comparison import row_error
from pypto_moe.interfaces.ops import fixed_experts, planned_experts
from pypto_moe.interfaces.runtime import dispatch, targets
from pypto_moe.kernels.chips import ASCEND_910
from pypto_moe.tools.common.presets import PRESETS
from pypto_moe.tools.workloads import FusedExperts
from support.cases import assert_accurate, assert_identical, assert_matches_reference
from support.models import changed, model_of

MODEL = model_of(hidden=160, experts=8, top_k=3, intermediate=48)
# Slot by slot or, with all experts, on the fixed schedule; from a list of rows; and from a counting sort.
EACH_PATH = pytest.mark.parametrize("tokens", [3, 21, 69])
EACH_PATH_IN_THE_SWEEP = pytest.mark.parametrize("tokens", [3, 21, pytest.param(69, marks=pytest.mark.sweep)])


@pytest.fixture
def planned(monkeypatch):
    """No fixed schedule, as on a rank that holds only some of the experts."""
    monkeypatch.setattr(fixed_experts, "serves", lambda *_: False)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def run(workload, device, **changes):
    return workload.call(workload.to_device(workload.arguments() | changes, device)).cpu()


@EACH_PATH_IN_THE_SWEEP
@pytest.mark.parametrize("activation", ["swiglu", "gelu"])
@pytest.mark.parametrize("quant", FusedExperts.quants)
def test_types_and_activations(device, quant, activation, tokens):
    dtype = torch.float16 if activation == "gelu" else torch.bfloat16
    assert_matches_reference(
        FusedExperts(changed(MODEL, activation=activation), tokens, dtype=dtype, ep=2, quant=quant), device
    )


@pytest.mark.parametrize("tokens", [1, 4, 5, 16, 17, 64, 65, 256, 257, 1025, 2048, 2051])
def test_token_counts_around_each_path(device, tokens):
    assert_matches_reference(FusedExperts(changed(MODEL, experts=4, top_k=2), tokens, ep=2), device)


@pytest.mark.sweep
def test_the_longest_prefill(device):
    assert_matches_reference(FusedExperts(MODEL, 16384, ep=2), device)


def test_a_preset(device):
    assert_matches_reference(FusedExperts(PRESETS["qwen3-30b-a3b"], 7, ep=32), device)


@EACH_PATH_IN_THE_SWEEP
@pytest.mark.parametrize("activation", ["swiglu", "gelu"])
def test_16_bit_against_plain_maths(device, tokens, activation):
    workload = FusedExperts(changed(MODEL, activation=activation), tokens, dtype=torch.float16, quant="none")
    a = workload.arguments()
    inner = torch.einsum("th,tkhi->tki", a["hidden_states"].float(), a["w13"][a["topk_ids"]].float())
    act = (
        torch.nn.functional.gelu(inner)
        if activation == "gelu"
        else inner[..., :48] * inner[..., :48].sigmoid() * inner[..., 48:]
    )
    expected = torch.einsum("tk,tki,tkih->th", a["topk_weights"], act, a["w2"][a["topk_ids"]].float())
    assert row_error(run(workload, device), expected) < 1e-3


def test_every_fp8_value_is_decoded_exactly(device):
    """GELU passes 16 unchanged, so the output is 16 times the one row of w2 that it meets."""
    values = torch.arange(256, dtype=torch.uint8)
    values[[127, 255]] = 0  # NaN
    w13, w2 = torch.zeros(1, 256, 32), torch.zeros(1, 32, 256, dtype=torch.uint8)
    w13[0, 0, 0], w2[0, 0] = 16, values
    fp8 = torch.float8_e4m3fn
    tensors = torch.eye(256)[:1].bfloat16(), w13.to(fp8), w2.view(fp8), torch.ones(1, 1), ints([[0]])
    scales = {"w13_scale": torch.ones(1, 32).to(device), "w2_scale": torch.ones(1, 256).to(device)}
    out = pypto_moe.fused_experts(
        *(t.to(device) for t in tensors), **scales, activation="gelu", quantize_activations=False
    )
    assert_identical(out[0].float(), values.view(fp8).float() * 16)


@EACH_PATH_IN_THE_SWEEP
@pytest.mark.parametrize(("ranks", "table"), [(2, "expert_map"), (4, "expert_mask"), (8, "expert_map")])
def test_ranks_add_up_to_one_rank(device, ranks, table, tokens):
    workload = FusedExperts(MODEL, tokens, dtype=torch.float16)
    whole, parts = workload.arguments(), []
    for rank in range(ranks):
        mine = torch.arange(MODEL.experts) % ranks == rank
        shard = {name: whole[name][mine] for name in ("w13", "w2", "w13_scale", "w2_scale")}
        shard[table] = (mine if table == "expert_mask" else mine.cumsum(0) * mine - 1).int()
        parts.append(run(workload, device, **shard).float())
    assert row_error(sum(parts), run(workload, device)) < 1e-3


@EACH_PATH_IN_THE_SWEEP
def test_shared_experts_as_extra_slots_beside_the_routers(device, tokens):
    """Six routed experts of which three are here, two shared ones, and a dummy id for another rank's tokens."""
    workload = FusedExperts(changed(MODEL, experts=5, top_k=4), tokens)
    weights, ids = torch.ones(tokens, 4), ints([[0, 0, 6, 7], [0, 0, 8, 8]] * tokens)[:tokens]
    on_device = weights.to(device), ids.to(device)
    pypto_moe.select_experts(
        torch.randn(tokens, 6).to(device), 2, True, None, None, None, *(t[:, :2] for t in on_device)
    )
    weights, ids = (t.cpu() for t in on_device)
    assert ids[:2, 2:].tolist() == [[6, 7], [8, 8]] and (weights[:, :2] < 1).all()
    assert_matches_reference(
        workload, device, topk_weights=weights, topk_ids=ids, expert_mask=ints([0, 1, 0, 1, 0, 1, 1, 1, 0])
    )


@EACH_PATH
def test_absent_slots_add_exactly_nothing(device, tokens):
    workload = FusedExperts(changed(MODEL, top_k=2), tokens, ep=2)
    x = workload.arguments()["hidden_states"][:1].repeat(tokens, 1)
    ids = ints([[0, -1], [-1, 0], [7, 5]] + [[6, -1]] * (tokens - 3))
    weights = torch.tensor([[1.0, torch.nan], [0.5, 0.5]] + [[torch.inf, 1.0]] * (tokens - 2))
    out = run(workload, device, hidden_states=x, topk_ids=ids, topk_weights=weights)
    assert out[0].all() and torch.equal(out[1], out[0] / 2) and not out[2:].any()


@pytest.mark.parametrize("tokens", [3, 64, 100])
@pytest.mark.parametrize("ids", [[2, 2, 2], [5, 6, 7]], ids=["one expert in every slot", "no local expert"])
def test_skewed_routing(device, tokens, ids):
    assert_matches_reference(FusedExperts(MODEL, tokens, ep=2), device, topk_ids=ints([ids] * tokens))


@pytest.mark.parametrize("tokens", [40, 69])
def test_a_row_is_the_same_on_each_path_and_beside_bad_rows(device, tokens):
    workload = FusedExperts(MODEL, tokens)
    a = workload.arguments()
    clean = run(workload, device)
    assert_identical(
        run(workload, device, **{n: a[n][7:10] for n in ("hidden_states", "topk_ids", "topk_weights")}), clean[7:10]
    )
    a["hidden_states"][0], a["hidden_states"][1] = torch.nan, 0
    out = run(workload, device, **a)
    assert torch.equal(out[2:], clean[2:]) and not out[1].any()


@pytest.mark.usefixtures("planned")
def test_several_experts_in_a_trip(monkeypatch):
    """Padding blocks run expert 0, which no token uses here. The interpreter then takes the experts in pieces."""
    workload = FusedExperts(model_of(64, 14, 2, 32), 7)
    a = workload.arguments()
    a["topk_ids"][a["topk_ids"] == 0] = -1
    expected = pypto_moe.reference.fused_experts(**a)
    a["w13_scale"][0] = a["w2_scale"][0] = torch.nan
    with targets.modelling(chip := ASCEND_910.with_cores(2)):
        assert workload.launches(chip)[-1].options["blocks"].per_trip == 3
        whole = workload.call(a)
        monkeypatch.setattr(splitting, "COMFORTABLE_BYTES", 1e6)
        assert_identical(workload.call(a), whole)
    assert_accurate(workload.compare(a, whole, expected))


def test_empty_batch():
    a = FusedExperts(MODEL, 1).arguments()
    with dispatch.intercept(lambda launch: pytest.fail("launched")):
        out = pypto_moe.fused_experts(**a | {n: a[n][:0] for n in ("hidden_states", "topk_ids", "topk_weights")})
    assert out.shape == (0, MODEL.hidden)


@pytest.mark.parametrize(("tokens", "is_fixed"), [(3, True), (3, False), (21, False), (69, False)])
@pytest.mark.parametrize("has_map", [False, True])
def test_the_kernels_drop_what_is_out_of_range(request, tokens, is_fixed, has_map):
    """As on the device, where nothing checks values first."""
    if not is_fixed:
        request.getfixturevalue("planned")
    workload = FusedExperts(MODEL, tokens)
    a = workload.arguments() | {"topk_ids": ints([[-5, 1, 8], [2**31 - 1, 0, 2], [-(2**31), 3, 4]] * (tokens // 3))}
    valid = a | {"topk_ids": ints([[-1, 1, -1], [-1, 0, 2], [-1, 3, 4]] * (tokens // 3))}
    if has_map:
        a["expert_map"], valid["expert_map"] = ints([99, 1, -9, 8, 7, 0, 0, 0]), ints([-1, 1, -1, -1, 7, 0, 0, 0])
    assert_accurate(workload.check(valid, workload.call_through(a, host.interpret)))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"topk_ids": ints([[0, 1, 8]])}, ValueError, "topk_ids must hold values from -1 to 7, got 8"),
        ({"topk_ids": ints([[0, 1, -2]])}, ValueError, "topk_ids must hold values from -1 to 7, got -2"),
        ({"topk_ids": torch.full((1, 3), 2**32)}, ValueError, "topk_ids must hold values from -1 to 7"),
        ({"topk_ids": torch.zeros(1, 3).short()}, TypeError, "topk_ids must have dtype torch.int32 or torch.int64"),
        ({"topk_weights": torch.ones(1, 2)}, ValueError, r"topk_weights must have shape \[1, 3\]"),
        ({"expert_map": ints([8] * 8)}, ValueError, "expert_map must hold values from -1 to 7, got 8"),
        ({"expert_mask": ints([2] * 8)}, ValueError, "expert_mask must hold values from 0 to 1"),
        ({"expert_mask": ints([1] * 9)}, ValueError, "expert_mask must mark at most the 8"),
        ({"expert_mask": ints([1] * 8), "expert_map": ints([1] * 8)}, ValueError, "got both"),
        ({"w2_scale": None}, TypeError, "w2_scale must be a torch.Tensor, got NoneType"),
        ({"activation": "relu"}, ValueError, "activation must be"),
        ({"activation": "gelu"}, ValueError, r"w13 must have shape \[8, 160, 48\]"),
        (
            {"w2_smooth_scale": torch.ones(8, 48), "quantize_activations": False},
            ValueError,
            "w2_smooth_scale must be None",
        ),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        run(FusedExperts(MODEL, 1), "cpu", **change)


@EACH_PATH
def test_weights_may_be_widened_a_few_experts_at_a_time(device, monkeypatch, tokens):
    workload = FusedExperts(changed(MODEL, experts=10), tokens, ep=2, quant="w8a16")
    whole = run(workload, device)
    monkeypatch.setattr(planned_experts, "WIDE_BYTES", 100_000)
    assert len(workload.launches()[-1].tensors["w2_wide"]) == 2 * MODEL.intermediate
    assert_identical(run(workload, device), whole)


def test_a_call_too_large_for_the_interpreter_is_refused():
    workload = FusedExperts(PRESETS["glm-4.5"], 2048, ep=8, quant="fp8")
    with pytest.raises(ValueError, match="GB in PyPTO's interpreter"):
        workload.call(workload.arguments(values=False))


@pytest.mark.parametrize(("tokens", "quant"), [(3, "w8a8-smooth"), (37, "w8a8-smooth"), (69, "w8a8"), (5, "fp8")])
def test_the_interpreter_may_take_a_few_experts_at_a_time(monkeypatch, tokens, quant):
    workload = FusedExperts(model_of(128, 12, 3, 64), tokens, ep=2, quant=quant)
    arguments, launches, interpret = workload.arguments(), [], host._interpret_whole
    arguments["topk_ids"][arguments["topk_ids"] == 2] = -1  # an idle expert between busy ones
    whole = workload.call(arguments)
    monkeypatch.setattr(splitting, "COMFORTABLE_BYTES", 3e6 if tokens > 4 else 0)
    monkeypatch.setattr(
        host, "_interpret_whole", lambda launch, *a, **k: launches.append(launch) or interpret(launch, *a, **k)
    )
    assert_identical(workload.call(arguments), whole)
    assert len(launches) >= 3 and len(launches[-1].tensors["w13"]) < 6


@EACH_PATH
def test_a_result_too_large_for_fp16_is_weighted_first(device, tokens):
    ones = functools.partial(torch.ones, device=device)
    layers = {"w13": ones(1, 64, 96, dtype=torch.int8), "w2": ones(1, 48, 64, dtype=torch.int8)}
    scales = {"w13_scale": ones(1, 96) / 2, "w2_scale": ones(1, 64) * 2}
    routes = {"topk_weights": ones(tokens, 1) / 8, "topk_ids": ones(tokens, 1, dtype=torch.int32) - 1}
    for op in (pypto_moe.fused_experts, pypto_moe.reference.fused_experts):
        assert op(ones(tokens, 64).half(), **layers, **scales, **routes).unique().tolist() == [12288]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_types_of_another_router(device, dtype):
    workload = FusedExperts(MODEL, 3)
    arguments = workload.to_device(workload.arguments(), device)
    weights, ids = arguments["topk_weights"].to(dtype), arguments["topk_ids"].long()
    expected = workload.call(arguments | {"topk_weights": weights.float()})
    assert_identical(workload.call(arguments | {"topk_weights": weights, "topk_ids": ids}), expected)


def test_the_largest_layer_takes_its_tokens_in_shorter_pieces():
    launches = FusedExperts(model_of(16384, 1024, 32, 1), 2048).launches()
    assert [len(launch.first) for launch in launches] == [1024] * 4
    assert launches[-1].most_rows * 16384 < 2**31
