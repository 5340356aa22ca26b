import json

from pypto_moe.tools import chip_rules
from pypto_moe.tools.commands.verify import variants
from pypto_moe.tools.presets import TP_SIZES


def test_report(command, small, tmp_path):
    done = command("verify", *small, "--op", "gate", "--tokens", "3,20", "--report", tmp_path / "report.json")
    assert done.status == 0 and "2 variants passed, 0 failed" in done.out
    results = json.loads((tmp_path / "report.json").read_text())["results"]
    assert [(row["failures"], row["workspace_bytes"] > 0, list(row["errors"])) for row in results] == [
        ([], True, ["logits"])
    ] * 2


def test_a_broken_rule_fails(command, small, monkeypatch):
    monkeypatch.setitem(chip_rules.CASTS, "BF16", set())
    done = command("verify", *small, "--op", "gate", "--tokens", 3)
    assert done.status == 1 and "from BF16 to FP32" in done.out and "0 variants passed, 1 failed" in done.out


def test_each_variant_is_selected_once():
    assert len(list(variants(["moe_fusion"], ["glm-4.5"], [8], None, False, "910"))) == 9
    assert len(list(variants(["moe_fusion"], ["glm-4.5"], [8], None, True, "910"))) == 9 * 8  # gate, input, layout
    assert len(list(variants(["select_experts"], ["glm-4.5"], TP_SIZES, [16], True, "910"))) == 1
