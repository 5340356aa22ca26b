"""The four decode ops against their references."""

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from pypto_moe.interfaces.model.comparison import row_error
from pypto_moe.kernels.tiling.problem import BUCKETS
from pypto_moe.tools.common.names import TP_SIZES
from pypto_moe.tools.common.presets import PRESETS
from pypto_moe.tools.workloads import Gate, MoeFusion, SelectExperts, SharedExpert
from support.cases import DECODE, SMALL, assert_matches_reference
from support.models import changed, model_of

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
BOUNDARIES = sorted({edge + step for edge in BUCKETS[:-1] for step in (-1, 0, 1)} - {0} | {1024, 1026})
SEEDED = settings(
    max_examples=20,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)


@pytest.mark.parametrize("tp", TP_SIZES)
@pytest.mark.parametrize("model", PRESETS)
def test_presets(device, model, tp):
    assert_matches_reference(MoeFusion(PRESETS[model], 7, tp), device)


@pytest.mark.parametrize("kind", [Gate, SelectExperts, SharedExpert])
@pytest.mark.parametrize("model", PRESETS)
def test_separate_ops_at_full_size(device, kind, model):
    assert_matches_reference(kind(PRESETS[model], 19, 16), device)


@pytest.mark.parametrize("tokens", BOUNDARIES)
@pytest.mark.parametrize("kind", DECODE)
def test_token_counts_around_each_block(device, kind, tokens):
    assert_matches_reference(kind(SMALL, tokens), device)


@pytest.mark.parametrize("gate_dtype", [FP32, BF16])
@pytest.mark.parametrize(
    ("kind", "dtype"), [(Gate, FP32), (Gate, BF16), (Gate, FP16), (MoeFusion, BF16), (MoeFusion, FP16)]
)
def test_matmul_types(device, kind, dtype, gate_dtype):
    workload = kind(SMALL, 9, dtype=dtype, gate_dtype=gate_dtype)
    bias = {"e_score_bias": torch.randn(SMALL.experts) / 10} if kind is MoeFusion else {}
    assert_matches_reference(workload, device, **bias)


@pytest.mark.parametrize("nz", [True, False])
@pytest.mark.parametrize("scale_dtype", [BF16, FP16, FP32])
def test_scale_types_and_layouts(device, scale_dtype, nz):
    workload = SharedExpert(SMALL, 9)
    scales = {name: workload.arguments()[name].to(scale_dtype) for name in ("w13_scale", "w2_scale")}
    assert_matches_reference(workload, device, nz, **scales)


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_16_bit_logits(device, dtype):
    assert_matches_reference(SelectExperts(SMALL, 9), device, router_logits=torch.randn(9, SMALL.experts).to(dtype))


@pytest.mark.parametrize("kind", DECODE)
@pytest.mark.parametrize("model", [model_of(1000, 37, 5, 88), model_of(77, 3, 3, 13), model_of(16384, 1024, 16, 32)])
def test_remainders_and_limits(device, kind, model):
    assert_matches_reference(kind(model, 18), device)


@st.composite
def models(draw):
    groups, members = draw(st.sampled_from([1, 1, 2, 3, 8])), draw(st.integers(2, 40))
    kept = draw(st.integers(1, groups))
    return model_of(
        hidden=draw(st.integers(8, 160)) * 8,
        experts=groups * members,
        top_k=draw(st.integers(1, min(kept * members, 12))),
        intermediate=draw(st.integers(2, 40)) * 8,
        groups=groups,
        kept_groups=kept,
        scoring=draw(st.sampled_from(["sigmoid", "softmax"])),
        has_bias=draw(st.booleans()),
        renormalize=draw(st.booleans()),
        factor=draw(st.sampled_from([1.0, 2.5])),
    )


@pytest.mark.parametrize("kind", [SelectExperts, MoeFusion])
@SEEDED
@given(model=models(), tokens=st.integers(1, 150), group_score=st.sampled_from([None, "max", "top2_sum"]))
def test_any_shape_and_routing(device, kind, model, tokens, group_score):
    workload = kind(model, tokens)
    assert_matches_reference(workload, device, group_score=group_score)


def test_w8a8_is_close_to_the_unquantised_network(device):
    """An oracle that shares nothing with the reference. W8A8 itself costs up to about 4%."""
    workload = SharedExpert(changed(SMALL, hidden=512, intermediate=256), 16)
    a = workload.arguments()
    gate, up = (a["hidden_states"].float() @ (a["w13"] * a["w13_scale"].float())).chunk(2, dim=1)
    expected = (torch.nn.functional.silu(gate) * up) @ (a["w2"] * a["w2_scale"].float())
    assert row_error(workload.call(workload.to_device(a, device)), expected) < 0.042


def test_a_long_prefill(device):
    """On the CPU this one is interpreted in pieces."""
    assert_matches_reference(MoeFusion(model_of(2048, 8, 2, 32), 2100), device)
