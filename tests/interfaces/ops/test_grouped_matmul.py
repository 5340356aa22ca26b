import pytest
import torch

import pypto_moe
from pypto_moe.interfaces.cpu import host
from pypto_moe.interfaces.model.comparison import row_error
from pypto_moe.tools.workloads import GroupedMatmul
from support.cases import assert_accurate, assert_identical, assert_matches_reference
from support.models import model_of

MODEL = model_of(hidden=288, experts=4, top_k=2, intermediate=96)
TWENTY_ROWS = GroupedMatmul(MODEL, 10)
SHARED = torch.linspace(-1, 1, 3 * 288).view(3, 288).bfloat16()


def test_by_hand(device):
    x, w = torch.tensor([[1, 2], [3, 4], [5, 6]]), torch.tensor([[[1], [1]], [[9], [9]], [[2], [-1]]])
    tensors = {
        "x": x.to(torch.int8),
        "w": w.to(torch.int8),
        "group_list": torch.tensor([2, 0, 1]),
        "scale": torch.tensor([[0.5], [9.0], [2.0]]),
        "logit": torch.tensor([1.0, 2.0, 3.0]),
        "row_index": torch.tensor([2, 0, 2]),
        "shared_input": torch.tensor([[10.0]]).bfloat16(),
    }
    tensors = {name: tensor.to(device) for name, tensor in tensors.items()}
    out = pypto_moe.grouped_matmul_finalize_routing(
        **tensors, shared_input_weight=0.5, shared_input_offset=1, output_bs=4
    )
    assert out.flatten().tolist() == [7, 5, 25.5, 0]


@pytest.mark.parametrize("tokens", [1, 40, 41, 289])
def test_sizes_around_each_block_of_tokens(device, tokens):
    assert_matches_reference(GroupedMatmul(MODEL, tokens), device)


@pytest.mark.parametrize("counts", [[32, 33, 64, 65], [96, 97, 128, 129]], ids=str)
def test_groups_around_each_size_of_block(device, counts):
    assert_matches_reference(GroupedMatmul(MODEL, 225), device, group_list=torch.tensor(counts))


@pytest.mark.parametrize(
    "changes",
    [
        {"nz": False},
        {"group_list": torch.tensor([3, 3, 12, 20]), "group_list_type": 0},
        {"group_list": torch.tensor([0, 20, 0, 0])},
        {"group_list": torch.tensor([4, 0, 5, 0]), "logit": torch.tensor([1.0] * 9 + [torch.nan] * 11)},
        {"group_list": torch.zeros(4).long(), "logit": torch.full((20,), torch.nan)},
        {"row_index": torch.tensor([3] * 17 + [9, 0, 0], dtype=torch.int32)},
        {"shared_input": SHARED, "shared_input_offset": 4, "shared_input_weight": -0.25},
        {"shared_input": None, "pertoken_scale": None},
        {"shared_input": None, "scale": None, "logit": None, "row_index": None, "output_bs": 0},
    ],
    ids=lambda changes: "+".join(changes),
)
def test_options(device, changes):
    assert_matches_reference(TWENTY_ROWS, device, **changes)


def test_a_shared_input_within_several_blocks_of_tokens(device):
    assert_matches_reference(GroupedMatmul(MODEL, 90), device, shared_input=SHARED, shared_input_offset=44)


def test_a_token_with_rows_in_several_chunks_and_rounds(device):
    """The plan sorts 4,096 rows at a time, by two digits of base 512."""
    tokens = torch.randint(0, 600, (4200,), generator=torch.Generator().manual_seed(0))
    workload = GroupedMatmul(model_of(8, 8, 7, 32), 600)
    assert tokens.bincount().max() > 16
    assert_matches_reference(workload, device, row_index=tokens)


def test_a_token_adds_its_rows_in_one_order_in_any_batch(device):
    a = TWENTY_ROWS.to_device(TWENTY_ROWS.arguments() | {"shared_input": None}, device)
    a["row_index"] %= 2
    moved = a | {"row_index": a["row_index"] + 39, "output_bs": 50}
    assert_identical(TWENTY_ROWS.call(moved)[39:41], TWENTY_ROWS.call(a)[:2])


def test_no_rows(device):
    a = TWENTY_ROWS.arguments()
    empty = {name: a[name][:0] for name in ("x", "logit", "pertoken_scale", "row_index")}
    assert_matches_reference(TWENTY_ROWS, device, **empty, group_list=torch.zeros(4).long())


@pytest.mark.parametrize("quant", ["w4a8", "w4a8-npu"])
@pytest.mark.parametrize(("k_groups", "changes"), [(3, {}), (1, {"offset": None, "bias": None})], ids=["all", "least"])
def test_int4(device, quant, k_groups, changes):
    assert_matches_reference(GroupedMatmul(MODEL, 10, quant=quant, k_groups=k_groups), device, **changes)


@pytest.mark.parametrize("has_bias", [True, False])
def test_repacking_keeps_the_result(device, has_bias):
    workload = GroupedMatmul(MODEL, 10, quant="w4a8-npu", k_groups=2)
    a = workload.arguments() | ({} if has_bias else {"bias": None})
    repacked = dict(zip(("w", "scale", "bias"), pypto_moe.repack_int4(a["w"], a["scale"], a["bias"]), strict=True))
    assert repacked["w"].nbytes == a["w"].nbytes
    assert_accurate(workload.check(a, workload.call(workload.to_device(a | repacked, device))))


def test_repacking_refuses():
    w, scale, bias = pypto_moe.pack_int4(torch.zeros(2, 6, 8, dtype=torch.int8), torch.ones(2, 8))
    repacked, plain_scale, _ = pypto_moe.repack_int4(w, scale, bias)
    with pytest.raises(TypeError, match=r"w must .*int32"):
        pypto_moe.repack_int4(repacked, plain_scale)
    with pytest.raises(ValueError, match="k in multiples of the 4 groups"):
        pypto_moe.repack_int4(w, scale.repeat(1, 4, 1))
    with pytest.raises(TypeError, match=r"scale must .*float32"):
        pypto_moe.grouped_matmul_finalize_routing(torch.zeros(1, 6).char(), repacked, torch.tensor([1, 0]), scale=scale)


def test_packed_int4_gives_the_true_product(device):
    weight, scale = torch.randint(-8, 8, (1, 64, 40), dtype=torch.int8), torch.rand(1, 40)
    weight[0, 0, :8] = torch.tensor([1, 2, 3, 4, 5, 6, -8, -1])
    w, packed_scale, bias = pypto_moe.pack_int4(weight, scale)
    assert w[0, 0, 0].item() & 0xFFFFFFFF == 0xF8654321
    x = torch.randint(-128, 128, (5, 64), dtype=torch.int8)
    x, w, groups, packed_scale, bias = (t.to(device) for t in (x, w, torch.tensor([5]), packed_scale, bias))
    out = pypto_moe.grouped_matmul_finalize_routing(x, w, groups, scale=packed_scale, bias=bias)
    assert row_error(out, x.cpu().float() @ (weight[0] * scale)) < 1e-5
    with pytest.raises(ValueError, match="values from -8 to 7"):
        pypto_moe.pack_int4(weight + 1, scale)


def test_a_nan_stays_in_its_token(device):
    a = TWENTY_ROWS.to_device(TWENTY_ROWS.arguments(), device)
    clean = TWENTY_ROWS.call(a)
    a["pertoken_scale"][a["row_index"] == 0], a["shared_input"][1] = torch.nan, torch.inf
    assert_identical(TWENTY_ROWS.call(a)[2:], clean[2:])


@pytest.mark.parametrize(("quant", "name"), [("w8a8", "scale"), ("w4a8", "scale"), ("w4a8-npu", "bias")])
def test_a_nan_in_one_expert_reaches_only_its_tokens(device, quant, name):
    workload = GroupedMatmul(MODEL, 10, quant=quant)
    a = workload.to_device(workload.arguments(), device)
    clean = workload.call(a).cpu()
    a[name][0] = torch.nan
    is_its = torch.isin(torch.arange(10), a["row_index"][: a["group_list"][0]].cpu())
    out = workload.call(a).cpu()
    assert 0 < is_its.sum() < 10 and out[is_its].isnan().all()
    assert_identical(out[~is_its], clean[~is_its])


@pytest.mark.parametrize(("group_list", "kind"), [([-3, 8, 1000, 5], 1), ([-3, 8, 1000, 1000], 0)])
def test_the_kernel_clamps_groups_and_drops_rows(group_list, kind):
    """As on the device, where nothing checks values first."""
    a = TWENTY_ROWS.arguments()
    valid = a | {"group_list": torch.tensor([0, 8, 12, 0]), "logit": a["logit"] * (torch.arange(20) > 2)}
    wild = torch.cat([torch.tensor([-1, 10, 10**9]), a["row_index"][3:]])
    out = TWENTY_ROWS.call_through(
        a | {"group_list": torch.tensor(group_list), "group_list_type": kind, "row_index": wild}, host.interpret
    )
    assert_accurate(TWENTY_ROWS.check(valid, out))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"group_list": torch.tensor([9, 9, 9, 0])}, "add up to at most the 20 rows of x, got 27"),
        ({"group_list": torch.tensor([-1, 9, 9, 0])}, "group_list must hold values from 0 to 20, got -1"),
        ({"group_list": torch.tensor([9, 5, 9, 9]), "group_list_type": 0}, "must not decrease"),
        ({"group_list_type": 2}, "group_list_type must be from 0 to 1"),
        ({"row_index": torch.full((20,), 10)}, "row_index must hold values from 0 to 9, got 10"),
        ({"shared_input_offset": 1}, "shared_input must have 0 to 9 rows at offset 1, got 10"),
        ({"bias": torch.zeros(4, 288)}, "bias must be None with int8 weights"),
        ({"logit": torch.ones(19)}, r"logit must have shape \[20\]"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        TWENTY_ROWS.call(TWENTY_ROWS.arguments() | change)
