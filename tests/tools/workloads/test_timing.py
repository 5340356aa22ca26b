"""The timing method, on a stand-in whose ops take planted times."""

import pytest
import torch

from pypto_moe.kernels.chips import ASCEND_910
from pypto_moe.tools.common.presets import PRESETS
from pypto_moe.tools.workloads import FusedExperts, Gate, MoeFusion, MoeLayer, SelectExperts, contest, measure, timing
from support import clocked_chip
from support.cases import SMALL
from support.clocked_chip import FILLER_US, HOST_US, HOT_SHARE, SET_UP_US
from support.models import changed

CPU = torch.device("cpu")
FUSION = MoeFusion(changed(SMALL, experts=64, intermediate=128), 3)
UNFAIR = MoeFusion(changed(FUSION.model, scoring="sqrtsoftplus"), 3)  # only vLLM-Ascend has a top-k for it


@pytest.fixture
def chip(torch_npu, launches, monkeypatch):
    return clocked_chip.ClockedChip(torch_npu, launches, monkeypatch)


def test_both_sides_read_cold_weights_and_the_filler_is_subtracted(chip):
    chip.stock = lambda tokens, has_shared_expert: 40 if has_shared_expert else 15
    row = contest.hold(FUSION, CPU, replayed=True)
    assert [row[f"{side}us"] for side in ("", "stock_", "stock_without_shared_")] == pytest.approx([30, 40, 15])
    assert row["filler_us"] == pytest.approx(FILLER_US, abs=1)
    assert (row["outcome"], row["outcome_without_shared"]) == ("win", "loss")


def test_more_fillers_evict_weights_that_are_too_large_to_copy(chip, monkeypatch):
    monkeypatch.setattr(timing, "MOST_COPIED_BYTES", 0)
    row = contest.hold(FUSION, CPU, replayed=True)
    assert (row["weight_copies"], row["us"], row["stock_us"]) == pytest.approx((1, 30, 40))
    assert measure.replay_us(FUSION, CPU) == pytest.approx(30)
    with_one_filler = timing.under_replay({"ours": contest.our_side(FUSION, CPU)}, CPU)
    assert with_one_filler["ours"].us == pytest.approx(30 * (1 + 59 * HOT_SHARE) / 60)  # only the first call is cold


def test_an_eager_time_hides_nothing(chip):
    row = contest.hold(FUSION, CPU, replayed=False)
    assert (row["us"], row["stock_us"]) == pytest.approx((30 + SET_UP_US + HOST_US, 40))


def test_the_number_of_copies(torch_npu):
    def copies(workload):
        return timing.weight_copies(workload, workload.arguments(values=False))

    glm = PRESETS["glm-4.5"]
    assert copies(MoeFusion(glm, 16, 1)) == 15  # of 26.9 MB, for twice 192 MiB
    assert copies(Gate(PRESETS["qwen3-30b-a3b"], 16)) == 60 and copies(SelectExperts(glm, 16)) == 1
    assert copies(FusedExperts(glm, 1, ep=1)) == 1  # 3.8 GB each
    assert copies(FusedExperts(glm, 1, tp=8)) == 9  # a token reads 24 MB of each 475


def test_the_time_is_the_median_and_the_spread_leaves_out_the_extremes(chip):
    # No mean, extreme, first, middle or last of these is their median. The filler's replay takes every other value.
    rounds = [900] * 3 + [4] * 3 + [5] + [9] * 8 + [500] * 2 + [1] * 5 + [-20] * 2
    chip.noises = rounds
    time = timing.under_replay({"ours": contest.our_side(FUSION, CPU)}, CPU)["ours"]
    assert time == pytest.approx((35, 8))


def test_a_chip_that_slows_down_favours_no_side(chip):
    chip.ours, chip.slowdown = lambda tokens, is_widened: 40, lambda now: 1 + now / 1e6
    row = contest.hold(FUSION, CPU, replayed=True)
    assert row["outcome"] == "tie" and row["us"] > 45 and row["stock_us"] == pytest.approx(row["us"], rel=0.02)


@pytest.mark.parametrize(
    ("ours", "fair", "unfair"),
    [(37, "win", "not comparable"), (39, "tie", "not comparable"), (41, "tie", "not comparable"), (43, "loss", "loss")],
)
def test_outcomes(chip, ours, fair, unfair):
    chip.ours, chip.noises = lambda tokens, is_widened: ours, [-1, 0, 1]
    rows = [contest.hold(workload, CPU, replayed=True) for workload in (FUSION, UNFAIR)]
    assert [row["outcome"] for row in rows] == [fair, unfair] and rows[0]["spread_us"] == pytest.approx(2)
    assert ["stock_caveats" in row for row in rows] == [False, True]


def test_a_call_that_takes_no_time_is_not_believed(chip):
    with pytest.raises(RuntimeError, match="another program"):
        timing.under_replay({"ours": lambda: None}, CPU)


def test_bench_has_the_same_times_in_cycles(chip):
    row = measure.measured(FUSION, CPU, ASCEND_910)
    assert (row["source"], row["cycles"], row["stock_cycles"], row["outcome"]) == ("device", 54_000, 72_000, "win")
    assert row["unfused_cycles"] == (3 * 30 + 2 * SET_UP_US) * 1800


def test_a_format_that_the_stock_ops_lack_is_not_comparable(chip):
    row = measure.measured(FusedExperts(SMALL, 3, ep=8, quant="fp8"), CPU, ASCEND_910)
    assert row["outcome"] == "not comparable" and "fp8" in row["stock_error"] and "stock_cycles" not in row


def test_the_seed_changes_the_routing_that_a_layer_computes():
    draws = [draw.arguments() for draw in MoeLayer(SMALL, 3).draws()]
    assert len({draw["hidden_states"].sum().item() for draw in draws}) == 3
