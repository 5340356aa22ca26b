"""Sizes as `--model`."""

import pytest

from pypto_moe.tools.common import options
from pypto_moe.tools.common.presets import PRESETS, find_model
from pypto_moe.tools.workloads import WORKLOADS

pytestmark = pytest.mark.any_pypto


@pytest.mark.parametrize(
    ("text", "weight", "rows"),
    [
        ("k=2048,n=7168,e=8", (8, 2048, 7168), 576),
        ("e=32, k=64, n=256", (32, 64, 256), 576),
        ("n=96,e=3,k=32", (3, 32, 96), 216),
    ],
)
def test_sizes_in_any_order(text, weight, rows):
    arguments = options.workload("grouped_matmul_finalize_routing", text, 72, None).arguments(values=False)
    assert (arguments["w"].shape, len(arguments["x"])) == (weight, rows)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("k=64", "lacks n and e"),
        ("k=64,n=64,e=2,m=5", "'m' is unknown"),
        ("k=64,n=64,k=32", "'k' is repeated"),
        ("k=64,n=0,e=2", "n in --model must be a positive integer, got '0'"),
        ("k=2k,n=64,e=2", "k in --model must be a positive integer, got '2k'"),
        ("runs/lr=3/config.json", "an existing config.json"),
    ],
)
def test_bad_sizes(text, message):
    with pytest.raises(ValueError, match=message):
        find_model(text)


@pytest.mark.any_pypto
@pytest.mark.parametrize("op", WORKLOADS)
@pytest.mark.parametrize("preset", PRESETS)
def test_every_op_takes_every_preset(command, preset, op):
    """`tune --show` builds the workload as `bench` and `verify` do."""
    ranks = ["--ep", 32] if op == "grouped_matmul_finalize_routing" else []
    done = command("tune", "--show", "--op", op, "--model", preset, "--tokens", 16, *ranks)
    assert done.status == 0 and done.out.startswith("moe_fusion" if op == "logits_and_shared" else op)
