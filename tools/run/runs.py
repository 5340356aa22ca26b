"""The two things that `run` runs, and what it prints of each."""

import time
from pathlib import Path

import torch
import typer

from pypto_moe.interfaces.cpu import host
from pypto_moe.interfaces.layer.checkpoint.source import Checkpoint
from pypto_moe.interfaces.ops import checks
from pypto_moe.kernels.chips import Chip
from pypto_moe.kernels.tiling.problem import MAX_TOKENS
from pypto_moe.tools.common import options
from pypto_moe.tools.common.options import out
from pypto_moe.tools.common.presets import find_model
from pypto_moe.tools.run.layer_check import check_layer
from pypto_moe.tools.workloads import accuracy, measure
from pypto_moe.tools.workloads.device import replay_us

SHOWN_TOKENS = 4
LOADS_PER_LINE = 16
CPU_PLACES = {
    "interpreter": "the CPU, in PyPTO's interpreter",
    "emulator": "the CPU, in the emulator, as the code that PyPTO generates for an Ascend 910",
}


def _place(npu: torch.device | None, chip: Chip) -> str:
    return f"{npu} (Ascend {chip})" if npu else CPU_PLACES[host.runner()]


def _require_match(errors: accuracy.Accuracy) -> None:
    if failures := accuracy.failures(errors):
        out.print(f"MISMATCH    {'; '.join(failures)}", style="red")
        raise typer.Exit(1)


def run_layer(folder: Path, layer: int, quant: str, tokens: int, seed: int, device: int | None) -> None:
    checks.one_of("--quant", quant, ("w8a8", "none"))
    checks.integer("--tokens", tokens, 1, MAX_TOKENS)
    npu, chip = options.target(None, device)
    source = Checkpoint(folder.expanduser(), layer)
    shape = source.config
    sizes = f"H={shape.hidden}, E={shape.experts}, K={shape.top_k}, I={shape.intermediate}"
    out.print(f"MoELayer    {source.where} ({sizes}), --quant {quant}, {tokens} random tokens", soft_wrap=True)
    source.log_conversions(wanted := None if quant == "none" else quant)
    with options.progress() as progress:
        check = check_layer(source, wanted, tokens, seed, npu, progress.track)
    load = check.load
    out.print(f"ran on      {_place(npu, chip)}")
    out.print(f"error       {check.errors['layer'].value:.2%} in the worst row, against the unquantised maths")
    out.print(f"routing     {check.agreeing_tokens} of {tokens} tokens agree on their experts")
    out.print(f"load        {sum(map(bool, load))} of {len(load)} experts got tokens, at most {max(load)} each")
    for first in range(0, len(load), LOADS_PER_LINE):
        out.print(f"{first:10}: " + " ".join(f"{count:3}" for count in load[first : first + LOADS_PER_LINE]))
    _require_match(check.errors)


def run_fusion(model: str | None, tp: int | None, tokens: int, gate_dtype: str, seed: int, device: int | None) -> None:
    model = options.model_name("moe_fusion", model)
    shape = find_model(model)
    subject = options.workload("moe_fusion", shape, tokens, tp, gate_dtype)
    npu, chip = options.target(None, device)
    on_host = subject.arguments(seed)
    arguments = subject.to_device(on_host, npu or "cpu")
    shared = "no shared expert" if on_host["w2"] is None else f"I={len(on_host['w2'])}"
    sizes = f"H={shape.hidden}, E={shape.experts}, K={shape.top_k}, {shared}"
    out.print(f"moe_fusion  {model} {subject.parallelism} ({sizes}), {tokens} tokens")

    started = time.perf_counter()
    result = subject.call(arguments)
    weights, ids = (tensor.cpu() for tensor in result[:2])
    out.print(f"ran on      {_place(npu, chip)}; the first call took {time.perf_counter() - started:.1f} s")
    for token in range(min(tokens, SHOWN_TOKENS)):
        chosen = "  ".join(f"{i:3d}:{w:.2f}" for i, w in zip(ids[token].tolist(), weights[token].tolist(), strict=True))
        out.print(f"{'' if token else 'experts':12}token {token}  {chosen}", soft_wrap=True)

    errors = subject.check(on_host, result)
    parts = {"weights": "weights", "ffn": "FFN"}
    worst = ", ".join(f"{label} {errors[name].value:.1e}" for name, label in parts.items() if name in errors)
    out.print(f"error       {errors['ids'].value:.0f} rows with wrong ids; worst row: {worst}")
    _require_match(errors)
    if npu:
        out.print(f"time        {replay_us(lambda: subject.call(arguments)):.1f} us, measured under graph replay")
    else:
        cycles = measure.cycles(subject)
        out.print(f"time        {cycles:,} cycles = {cycles / chip.cycles_per_us:.1f} us, modelled for an Ascend 910B1")
