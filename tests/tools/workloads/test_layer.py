"""`bench --op moe_layer` must time what a `MoELayer` launches."""

import json

import pytest
import torch

from pypto_moe import MoELayer
from pypto_moe.interfaces.runtime import dispatch
from pypto_moe.tools.workloads import FusedExperts, stock
from pypto_moe.tools.workloads.layer import MoeLayer
from support.cases import SMALL
from support.hf_models import small_model


@pytest.mark.parametrize(("tokens", "dtype"), [(1, torch.float32), (16, torch.bfloat16), (100, torch.bfloat16)])
@pytest.mark.parametrize(("family", "quant"), [("glm4_moe", "w8a8"), ("glm4_moe", None), ("qwen3_moe", "w8a8")])
def test_it_has_the_launches_of_a_real_layer(family, quant, tokens, dtype):
    layer, real = MoELayer.from_transformers(small_model(family).model.layers[-1].mlp.to(dtype), quant), []
    with dispatch.intercept(real.append):
        layer(torch.zeros(tokens, layer.config.hidden).bfloat16())
    ours = MoeLayer(layer.config, tokens, gate_dtype=layer.gate_weight.dtype, quant=quant or "none").launches()
    assert [(one.kernel, one.choice, one.options) for one in ours] == [
        (one.kernel, one.choice, one.options) for one in real
    ]


def test_its_figures_add_up(command, small):
    def row(op, *flags):
        return json.loads(command("bench", *small, "--op", op, "--tp", 2, "--tokens", 5, "--json", *flags).out)[0]

    layer, parts = row("moe_layer"), (row("moe_fusion"), row("fused_experts", "--ep", 1))
    for key in ("cycles", "launches", "bytes_moved", "compulsory_bytes"):
        assert layer[key] == sum(part[key] for part in parts)


def test_its_rival_computes_both_parts(torch_npu):
    workload = MoeLayer(SMALL, 5)
    arguments = workload.arguments()
    *fused, routed = stock.rival(workload.op, arguments)()
    fusion = arguments.pop("fusion")
    assert torch.equal(fused[2], stock.rival("moe_fusion", fusion)()[2])
    assert torch.equal(routed, stock.rival(FusedExperts.op, arguments)())


def test_only_bench_takes_it(command):
    done = command("run", "--op", "moe_layer")
    assert done.status != 0 and "--op must be" in done.err
