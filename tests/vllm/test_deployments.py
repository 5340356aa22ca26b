"""Real processes over gloo on loopback. A factor or an all-reduce that is lost or doubled is far off."""

from unittest import mock

import pytest
import torch
from deployments import A3, ALL, DEPLOYMENTS, DP, EP, TP, names

from harness import RELEASE, release
from harness.checkpoints import checkpoint, clear_tokens
from harness.comparison import assert_replaces, both_ways, run
from harness.placement import EXPERT_IN_SLOT
from harness.server import serve
from pypto_moe.interfaces.serving.trial import STOCK
from pypto_moe.interfaces.vllm_plugin import routes

SEPARATE = ["gate", "ffn_shared_expert_quant", "select_experts"]
OVERLAP = {"multistream_overlap_shared_expert": True}
SHARED_DP = {"enable_shared_expert_dp": True}
FLASHCOMM = {"enable_flashcomm1": True}


@pytest.mark.parametrize("name", names(RELEASE))
def test_one_launch_matches_stock(ranks_for, name):
    _, arguments, fused, stock_op, family, formats = DEPLOYMENTS[name]
    results = ranks_for(arguments)(both_ways, family, formats, arguments)
    assert_replaces(fused, results, family, formats)
    for _, stock, ours in results:
        assert stock_op in dict(ours.stock_calls)
        on_second_stream = [[name for name, is_apart in run.stock_calls if is_apart] for run in (stock, ours)]
        assert on_second_stream[0] == on_second_stream[1]
        assert bool(on_second_stream[0]) == name.startswith("overlap")


@pytest.mark.parametrize(
    ("family", "arguments", "steps"),
    [
        pytest.param("glm4_moe", TP | EP | A3, ALL, id="split-by-mc2"),
        pytest.param("glm4_moe", TP | EP | {"chip": "A3"}, ALL, id="split-by-all-to-all"),
        pytest.param("glm4_moe", {"data_parallel_size": 2}, ALL, id="no-expert-parallelism"),
        pytest.param("deepseek_v3", TP | EP | A3 | {"ascend": FLASHCOMM | SHARED_DP}, ALL, id="flashcomm-mc2"),
    ],
)
def test_other_layouts(ranks, family, arguments, steps):
    assert_replaces(steps, ranks(both_ways, family, (), arguments), family)


@pytest.mark.parametrize("name", ["flashcomm", "shared_expert_dp"])
def test_the_shared_expert_alone_on_its_own_tokens(four_ranks, name):
    _, arguments, *_, family, _ = DEPLOYMENTS[name]
    results = four_ranks(both_ways, family, (), arguments, "1,-moe_fusion")
    assert_replaces(["shared expert"], results, family, kernels=["ffn_shared_expert_quant"])


@pytest.mark.parametrize(
    ("arguments", "steps"),
    [(TP | {"ascend": OVERLAP}, ALL), (TP | EP | A3 | {"ascend": OVERLAP | SHARED_DP}, ALL)],
    ids=["tp", "shared-expert-dp"],
)
def test_the_shared_expert_leaves_its_stream_if_chosen(ranks, arguments, steps):
    results = ranks(both_ways, "glm4_moe", (), arguments, "1", "fused")
    assert_replaces(steps, results, "glm4_moe")
    assert not any(is_apart for *_, ours in results for _, is_apart in ours.stock_calls)


@pytest.mark.parametrize("family", ["glm4_moe", "deepseek_v3"])
def test_the_stock_way_is_the_stock_layer(ranks, family):
    for _, stock, ours in ranks(both_ways, family, (), TP | EP | A3, "1", STOCK):
        assert ours.result.equal(stock.result) and (ours.kernels, ours.stock_calls) == ([], stock.stock_calls)


@pytest.mark.parametrize(
    ("switches", "arguments", "steps", "kernels"),
    [
        ("1,fused_experts", TP, ALL, ["moe_fusion", "experts_plan", "experts_sorted"]),
        ("1,fused_experts", DP, ALL, ["moe_fusion", "experts_plan", "experts_sorted"]),
        ("1,gate,select_experts,fused_experts,-moe_fusion", TP | EP | A3, ALL, SEPARATE),
    ],
    ids=["our-experts-tp", "our-experts-dp", "separate-ops"],
)
def test_other_switches(ranks, switches, arguments, steps, kernels):
    assert_replaces(steps, ranks(both_ways, "glm4_moe", (), arguments, switches), "glm4_moe", kernels=kernels)


def test_balancing_counts_the_same_load(ranks):
    def load(switches):
        server = serve(checkpoint("glm4_moe"), switches, **DEPLOYMENTS["eplb"].arguments)
        run(server)
        return release.expert_load(server.block)

    stock, ours = ranks(load, ""), ranks(load, "1")
    model, chosen = checkpoint("glm4_moe"), []
    with model.block.experts.register_forward_pre_hook(lambda _, given: chosen.append(given[1].flatten())):
        model.block(clear_tokens(model.block, 10)[None].float())
    by_slot = sum(stock) if stock[0].numel() == 16 else torch.cat(stock)  # all ranks' slots, or each rank's own
    assert by_slot.flatten().equal(chosen[-1].bincount(minlength=16)[EXPERT_IN_SLOT].to(by_slot))
    assert [counts.tolist() for counts in ours] == [counts.tolist() for counts in stock]


def test_one_rank_of_a_group_logs_the_summary(ranks):
    first, second = ranks(lambda: serve(checkpoint("glm4_moe"), "1", **TP, **EP, **A3).summary())
    assert first.splitlines()[1:] == [
        "  layer 1: moe_fusion",
        "    in one launch: gate, top-k, shared expert",
    ]
    assert second == ""


def test_our_experts_in_16_bits():
    formats, kernels = ("FLOAT", "FLOAT"), ["moe_fusion", "experts_plan", "experts_sorted"]
    assert_replaces(ALL, [both_ways("glm4_moe", formats, {}, "1,fused_experts")], "glm4_moe", formats, kernels)


def test_a_padding_row_arrives_with_distinct_ids():
    carrier, ids = torch.full((2, 16), 0.25), torch.tensor([[9, 0, 2, 15], [3, 2, 1, 0]], dtype=torch.int32)
    slots = routes.new_slots(4, ids.device)
    weights, arrived = routes.unpack(slots, torch.nn.functional.pad(routes.pack(slots, carrier, ids), (0, 0, 0, 1)))
    assert arrived.tolist() == [*ids.tolist(), [0, 1, 2, 3]] and weights.sum(1).tolist() == [1, 1, 0]
    stayed = routes.padded(carrier[:, :4], ids, 3)
    assert stayed[0].equal(weights) and stayed[1].equal(arrived)


@pytest.mark.parametrize(
    ("arguments", "packs"),
    [(DP | A3, False), (DP | {"chip": "A3"}, False), (DP, True), (TP | EP | A3, True)],
    ids=["mc2", "all-to-all", "gathered", "split"],
)
def test_routes_are_packed_only_where_rows_move(ranks, arguments, packs):
    def served():
        with mock.patch.object(routes, "pack", wraps=routes.pack) as pack:
            return run(serve(checkpoint("glm4_moe"), "1", **arguments)).kernels, pack.called

    assert ranks(served) == [(["moe_fusion"], packs)] * 2
