import json
from importlib import metadata

import pytest

from pypto_moe import reference
from pypto_moe.interfaces.cpu import host
from pypto_moe.tools.common.presets import PRESETS
from support import checkpoints, families, granite, quantized


def test_the_default_is_glm_at_full_size(command):
    done = command("run")
    assert done.status == 0
    for text in ("glm-4.5 --tp 8 (H=5120, E=160, K=8, I=192), 16 tokens", "interpreter", "token 3", "modelled", "OK"):
        assert text in done.out


@pytest.mark.emulator
def test_it_says_when_the_emulator_ran(command, small, monkeypatch):
    monkeypatch.setenv("PYPTO_MOE_CPU", "emulator")
    done = command("run", *small)
    assert done.status == 0 and "in the emulator" in done.out and "interpreter" not in done.out


@pytest.mark.parametrize("cpu", ["interpreter", pytest.param("emulator", marks=pytest.mark.emulator)])
@pytest.mark.parametrize(
    "preset", [name if name == "qwen3-30b-a3b" else pytest.param(name, marks=pytest.mark.sweep) for name in PRESETS]
)
def test_every_preset(command, monkeypatch, preset, cpu):
    monkeypatch.setenv("PYPTO_MOE_CPU", cpu)
    done = command("run", "--model", preset)
    assert done.status == 0 and "OK" in done.out and cpu in done.out


def test_several_token_counts_of_another_op_and_chip(command, small, tmp_path):
    flags = ["--op", "logits_and_shared", "--quant", "none", "--soc", "950", "--tokens", "1,5", "--report"]
    done = command("run", *small, *flags, tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert done.status == 0 and "Ascend 950" in done.out and report["soc"] == "950"
    assert [(row["tokens"], sorted(row["errors"])) for row in report["results"]] == [
        (n, ["ffn", "logits"]) for n in (1, 5)
    ]


def test_the_version(command):
    assert command("--version").out == f"pypto-moe {metadata.version('pypto-moe')}\n"


def test_a_mismatch_fails(command, small, monkeypatch):
    monkeypatch.setitem(reference.ACTIVATIONS, "swiglu", lambda x, activation: x.chunk(2, -1)[0])
    done = command("run", *small)
    assert done.status == 1 and "MISMATCH    ffn error" in done.out and "OK" not in done.out


def test_a_layer_of_a_checkpoint(command, tmp_path):
    checkpoints.save(tmp_path / "模型 1", form="modelslim")
    done = command("run", "--checkpoint", tmp_path / "模型 1", "--layer", 1, "--tokens", 3)
    assert done.status == 0 and "3 of 3 tokens agree" in done.out
    (load,) = [line for line in done.out.splitlines() if line.lstrip().startswith("0:")]
    assert sum(map(int, load.split()[1:])) == 3 * 4


@pytest.mark.sweep
@pytest.mark.parametrize("family", families.MODELS)
def test_a_layer_of_each_family(command, tmp_path, family):
    families.small_model(family).save_pretrained(tmp_path)
    done = command("run", "--checkpoint", tmp_path, "--layer", 1, "--tokens", 2)
    assert done.status == 0 and "2 of 2 tokens agree" in done.out


def test_a_converted_layer_that_routes_by_token_id(command, tmp_path):
    quantized.save(tmp_path, quantized.FORMS["fp4 of DeepSeek-V4"], layer=0)
    done = command("run", "--checkpoint", tmp_path, "--layer", 0, "--tokens", 2, "--quant", "none")
    assert done.status == 0 and "2 of 2 tokens agree" in done.out


@pytest.mark.sweep
@pytest.mark.parametrize("quant", ["w8a8", "none"])
def test_a_layer_of_a_trained_model(command, quant):
    done = command("run", "--checkpoint", granite.folder(), "--layer", 3, "--quant", quant)
    assert done.status == 0 and "16 of 16 tokens agree" in done.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run --model glm", "--model must be one of glm-4.5"),
        ("run --tp 7", "--tp must divide"),
        ("run --tokens 0", "--tokens must be from 1"),
        (f"run --seed {2**64}", "--seed must be from"),
        ("run --layer 3", "needs --checkpoint"),
        ("run --checkpoint nowhere --layer 3", "nowhere is none"),
        ("run --device 1", "there is none"),
        ("bench --tokens 1,x", "whole numbers"),
        ("bench --op topk", "--op must be"),
        ("bench --ep 2", "--ep divides routed experts"),
        ("bench --plot a.txt", "must end in .png"),
        ("bench --trace a.png --tokens 1,2", "one count"),
        ("verify --soc 310", "--soc must be"),
        ("verify --report .", "it is a folder"),
    ],
)
def test_bad_options_get_one_line(command, arguments, message):
    done = command(*arguments.split())
    assert done.status == 2 and message in done.err and done.err.count("\n") == 1


@pytest.mark.parametrize("fits", [True, False])
def test_a_whole_layer_says_if_other_kernels_ran(command, small, monkeypatch, fits):
    monkeypatch.setattr(host, "takes_whole", lambda launch: fits)
    done = command("run", *small, "--op", "moe_layer", "--tp", 2, "--tokens", 1)
    assert done.status == 0 and "OK" in done.out and ("our other kernels ran" in done.out) != fits
