"""The defaults of `--gate-dtype` and `--ep` describe a real server, and `--soc` takes a chip's own name."""

import json

import pytest
import torch

from pypto_moe.kernels.chips import ASCEND_910
from pypto_moe.tools.common import options
from pypto_moe.tools.common.presets import PRESETS
from pypto_moe.tools.verify.variants import variants

pytestmark = pytest.mark.any_pypto


def gate_of(model, **flags):
    return options.workload("moe_fusion", model, 1, 1, **flags).arguments(values=False)["gate_weight"].dtype


def test_only_some_presets_have_an_fp32_gate():
    assert {name for name in PRESETS if gate_of(name) != torch.bfloat16} == {"glm-4.5", "glm-4.5-air", "minimax-m2"}
    assert gate_of(None) == gate_of("deepseek-v3", gate_dtype="fp32") == torch.float32
    assert gate_of("glm-4.5", gate_dtype="bf16") == gate_of("k=64,n=64,e=8") == torch.bfloat16


@pytest.mark.parametrize(
    ("document", "dtype"),
    [
        ({"model_type": "glm4_moe_lite"}, torch.float32),
        ({"model_type": "glm4v_moe", "text_config": {"model_type": "glm4v_moe_text"}}, torch.float32),
        ({"model_type": "a_vision_model", "text_config": {"model_type": "minimax_m2"}}, torch.float32),
        ({"model_type": "qwen3_moe"}, torch.bfloat16),
    ],
)
def test_a_config_gets_the_gate_of_its_family(tmp_path, document, dtype):
    (tmp_path / "config.json").write_text(json.dumps(document))
    assert gate_of(str(tmp_path)) == gate_of(str(tmp_path / "config.json")) == dtype


@pytest.mark.parametrize(("model", "dtype"), [("glm-4.5", torch.float32), ("deepseek-v3", torch.bfloat16)])
def test_verify_checks_the_gate_that_is_served(model, dtype):
    (variant,) = variants(["moe_fusion"], [model], [None], [3], False, ASCEND_910)
    assert variant.workload.gate_dtype == dtype


@pytest.mark.parametrize(
    ("op", "tp", "ep", "routed", "shared"),
    [
        ("fused_experts", None, None, (20, 1536), None),
        ("fused_experts", 4, None, (160, 384), None),
        ("fused_experts", 1, None, (160, 1536), None),
        ("fused_experts", 4, 8, (20, 384), None),
        ("moe_layer", None, None, (20, 1536), 1536),
        ("moe_layer", 8, None, (160, 192), 192),
        ("moe_layer", 8, 8, (20, 1536), 192),
    ],
)
def test_what_one_rank_holds(op, tp, ep, routed, shared):
    arguments = options.workload(op, "glm-4.5", 1, tp, ep=ep).arguments(values=False)
    assert arguments["w2"].shape[:2] == routed and (shared is None or len(arguments["shared_w2"]) == shared)


def test_verify_over_several_tps_keeps_whole_experts_spread():
    found = variants(["fused_experts"], ["glm-4.5"], [1, 8], [3], False, ASCEND_910)
    assert [(variant.workload.tp, variant.workload.ep) for variant in found] == [(1, 8), (8, 1)]


@pytest.mark.parametrize(
    ("soc", "cores", "wanted"),
    [
        ("910", None, ("910", 24)),
        ("910", 20, ("910", 20)),
        ("910B3", None, ("910", 20)),
        ("910b3", 20, ("910", 20)),
        ("Ascend910B2", None, ("910", 24)),
        ("Ascend910_9372", None, ("910", 20)),
        ("950", None, ("950", 28)),
        ("950DT_9582", None, ("950", 32)),
    ],
)
def test_a_chips_own_name(soc, cores, wanted):
    npu, chip = options.target(soc, None, cores)
    assert npu is None and (chip.name, chip.cube_cores) == wanted


@pytest.mark.parametrize(
    ("soc", "cores", "message"),
    [
        ("910B9", None, "--soc must be .*910B3.*got '910B9'"),
        ("910B3", 24, "910B3 has 20 cube cores, and --cores is 24"),
    ],
)
def test_a_chip_that_does_not_exist(soc, cores, message):
    with pytest.raises(ValueError, match=message):
        options.target(soc, None, cores)


def test_a_report_has_the_number_of_cores(tmp_path):
    options.write_report(tmp_path / "report.json", "bench", options.target("910B3", None)[1], [])
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["format"], report["soc"], report["cube_cores"]) == (1, "910", 20)
