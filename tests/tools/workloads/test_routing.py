"""How the routed ops' workloads draw their experts."""

import pytest
import torch

from pypto_moe.tools.workloads import FusedExperts, GroupedMatmul
from support.models import model_of

pytestmark = [pytest.mark.any_pypto, pytest.mark.quick]
EIGHT = model_of(32, 8, 8, 32)


def groups(tokens, **options):
    return GroupedMatmul(EIGHT, tokens, **options).arguments()["group_list"]


def test_random_groups_are_uneven_and_follow_the_seed():
    first, again, other = (groups(72, routing="random", seed=seed).tolist() for seed in (1, 1, 2))
    assert groups(72).tolist() == [72] * 8
    assert first == again != other and sum(first) == 576 and len(set(first)) > 2


def test_skewed_shares_fall_with_the_root_of_a_shuffled_rank():
    counts = groups(8000, routing="skewed")
    odds = torch.arange(1, 9) ** -0.5
    torch.testing.assert_close(counts.sort(descending=True).values / 64000, odds / odds.sum(), rtol=0.05, atol=0)
    assert counts.diff().max() > 1000


@pytest.mark.parametrize("routing", ["random", "skewed"])
def test_a_token_of_fused_experts_has_distinct_experts(routing):
    ids = FusedExperts(model_of(32, 16, 8, 32), 50, routing=routing).arguments()["topk_ids"]
    assert (ids.sort().values.diff() > 0).all()


@pytest.mark.parametrize(
    ("line", "message"),
    [("bench --op fused_experts --routing odd", "--routing must be"), ("tune --seed 1", "moe_fusion does not compute")],
)
def test_flags_that_make_no_sense(command, line, message):
    result = command(*line.split())
    assert result.status and message in " ".join(result.err.split())
