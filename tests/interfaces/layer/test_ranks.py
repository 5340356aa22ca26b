"""Several ranks equal one, in real processes over gloo on loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import support
from pypto_moe import MoELayer
from pypto_moe.interfaces.layer.checkpoint.source import Checkpoint
from pypto_moe.interfaces.layer.shard import Shard
from pypto_moe.interfaces.layer.transformers.block import TransformersBlock
from pypto_moe.interfaces.model.comparison import row_error
from support import checkpoints
from support.cases import assert_identical
from support.hf_models import small_model

# The sums round to bf16 in another order. Cutting a W8A8 expert also gives each part its own quantisation scales.
TOLERANCES = {
    (2, "tensor", None): 0.01,
    (4, "tensor", "w8a8"): 0.03,
    (2, "expert", None): 0.01,
    (4, "expert", "w8a8"): 0.01,
}


def test_two_and_four_ranks_equal_one(tmp_path):
    checkpoints.save(tmp_path, "deepseek_v3")
    x = torch.randn(2, 192).bfloat16()
    torch.save(x, tmp_path / "x.pt")
    torch.save(list(TOLERANCES), tmp_path / "cases.pt")
    command = [sys.executable, Path(support.__file__).with_name("one_rank.py"), tmp_path]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    processes = [subprocess.Popen([*command, str(rank), "4"], env=environment) for rank in range(4)]
    try:
        assert [process.wait() for process in processes] == [0] * 4
    finally:
        for process in processes:
            process.kill()

    alone = {quant: MoELayer.from_checkpoint(tmp_path, 1, quant)(x) for quant in ("w8a8", None)}
    results = [torch.load(tmp_path / f"rank-{rank}.pt") for rank in range(4)]
    for case, tolerance in TOLERANCES.items():
        size, parallel, quant = case
        outputs, shapes = zip(*(result[case] for result in results[:size]), strict=True)
        assert set(shapes) == {(16, 128 // size, 192) if parallel == "tensor" else (16 // size, 128, 192)}
        assert_identical(outputs, outputs[:1] * size)
        assert row_error(outputs[0], alone[quant]) < tolerance, case


def test_a_rank_needs_no_file_of_anothers_experts(tmp_path):
    block = checkpoints.save(tmp_path)
    names = load_file(tmp_path / "model.safetensors")
    homes = {name: "absent.safetensors" if ".experts.3." in name else "model.safetensors" for name in names}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    layer = MoELayer(Checkpoint(tmp_path, 1), None, Shard(1, 2, "expert"))
    assert layer.expert_map.tolist() == [-1] * 8 + list(range(8))
    assert_identical(layer.w2.float(), block.experts.down_proj[8:].mT)


@pytest.mark.usefixtures("ops_in_torch")
@pytest.mark.parametrize(("parallel", "axis", "sizes"), [("expert", 0, [3, 3, 2]), ("tensor", 1, [43, 43, 42])])
def test_uneven_shares_add_up_to_the_whole(parallel, axis, sizes):
    block, x = small_model("glm4_moe", n_routed_experts=8).model.layers[-1].mlp, torch.randn(20, 192).bfloat16()
    layers = [MoELayer(TransformersBlock(block), None, Shard(rank, 3, parallel)) for rank in range(3)]
    assert [layer.w2.shape[axis] for layer in layers] == sizes
    routes = [layer.route(x) for layer in layers]
    routed = sum(layer.routed(x, *route[:2]).float() for layer, route in zip(layers, routes, strict=True))
    shared = routes[0][2] if parallel == "expert" else sum(route[2].float() for route in routes)
    assert row_error(routed + shared, block(x.float())) < 0.01


@pytest.mark.parametrize(("parallel", "what"), [("tensor", "intermediate size"), ("expert", "number of experts")])
def test_more_ranks_than_shares(tmp_path, parallel, what):
    checkpoints.save(tmp_path)
    with pytest.raises(ValueError, match=f"129 ranks must not exceed the {what}"):
        MoELayer(Checkpoint(tmp_path, 1), "w8a8", Shard(0, 129, parallel))
