"""`run` of an op on the CPU, and of a checkpoint's layer anywhere."""

import time
from pathlib import Path
from typing import Any

import torch

from pypto_moe.interfaces.cpu import host
from pypto_moe.interfaces.layer.checkpoint.source import Checkpoint
from pypto_moe.interfaces.ops import checks
from pypto_moe.interfaces.runtime import targets
from pypto_moe.kernels.catalog import DECODE_LAYER
from pypto_moe.kernels.chips import Chip
from pypto_moe.kernels.specs import Format
from pypto_moe.kernels.tiling.problem import MAX_TOKENS
from pypto_moe.tools.common import options
from pypto_moe.tools.common.options import out
from pypto_moe.tools.run.layer_check import check_layer
from pypto_moe.tools.workloads import accuracy, measure
from pypto_moe.tools.workloads.base import Workload

SHOWN_TOKENS = 4
LOADS_PER_LINE = 16

Row = dict[str, Any]


def _place(npu: torch.device | None, chip: Chip, format: Format | None = None) -> str:
    if npu:
        return f"{npu} (Ascend {chip})"
    if host.runner(format) == "emulator":
        return f"the CPU, in the emulator, as the code that PyPTO generates for an Ascend {chip}"
    return "the CPU, in PyPTO's interpreter"


def row_of(tokens: int, errors: accuracy.Accuracy) -> Row:
    values = {name: error.value for name, error in errors.items()}
    return {"tokens": tokens, "errors": values, "failures": accuracy.failures(errors)}


def conclude(rows: list[Row], chip: Chip, report: Path | None) -> bool:
    options.write_report(report, "run", chip, rows)
    if failures := [failure for row in rows for failure in row["failures"]]:
        out.print(f"MISMATCH    {'; '.join(failures)}", style="red")
    else:
        out.print("OK          matches the reference", style="green")
    return not failures


def title(subject: Workload, model: str) -> str:
    shape, sizes = subject.model, subject.arguments(values=False)
    width = "no shared expert" if sizes.get("w2") is None else f"I={sizes['w2'].shape[-2]}"
    if (shared := sizes.get("shared_w2")) is not None:
        width += f", shared I={len(shared)}"
    return (
        f"{subject.op}  {model} {subject.parallelism} (H={shape.hidden}, E={shape.experts}, K={shape.top_k}, {width})"
    )


def run_layer(
    checkpoint: str, layer: int, quant: str, tokens: int, seed: int, npu: torch.device | None, chip: Chip
) -> Row:
    checks.one_of("--quant", quant, ("w8a8", "none"))
    checks.integer("--tokens", tokens, 1, MAX_TOKENS)
    source = Checkpoint(checkpoint, layer)
    shape = source.config
    sizes = f"H={shape.hidden}, E={shape.experts}, K={shape.top_k}, I={shape.intermediate}"
    out.print(f"MoELayer    {source.where} ({sizes}), --quant {quant}, {tokens} random tokens", soft_wrap=True)
    source.log_conversions(wanted := None if quant == "none" else quant)
    with options.progress() as progress, targets.modelling(chip):
        check = check_layer(source, wanted, tokens, seed, npu, progress.track)
    load = check.load
    out.print(f"ran on      {_place(npu, chip)}")
    out.print(f"error       {check.errors['layer'].value:.2%} in the worst row, against the unquantised maths")
    out.print(f"routing     {check.agreeing_tokens} of {tokens} tokens agree on their experts")
    out.print(f"load        {sum(map(bool, load))} of {len(load)} experts got tokens, at most {max(load)} each")
    for first in range(0, len(load), LOADS_PER_LINE):
        out.print(f"{first:10}: " + " ".join(f"{count:3}" for count in load[first : first + LOADS_PER_LINE]))
    return row_of(tokens, check.errors)


def run_op(subject: Workload, model: str, seed: int, chip: Chip) -> Row:
    """On the CPU."""
    out.print(f"{title(subject, model)}, {subject.tokens} tokens")
    arguments, started = subject.arguments(seed), time.perf_counter()
    with targets.modelling(chip):
        result = subject.call(arguments)
    seconds, last = time.perf_counter() - started, subject.launches(chip)[-1]
    out.print(f"ran on      {_place(None, chip, last.options.get('format'))}, in {seconds:.1f} s")
    if last.kernel == DECODE_LAYER and not host.takes_whole(last):
        out.print(f"{'':12}The fixed schedule is too large for the interpreter, so our other kernels ran in its place.")
        out.print(f"{'':12}The time below is the fixed schedule's. To run it, set PYPTO_MOE_CPU=emulator.")
    errors = subject.check(arguments, result)
    for token in range(min(subject.tokens, SHOWN_TOKENS) if "ids" in errors else 0):
        chosen = zip(result[1][token].tolist(), result[0][token].tolist(), strict=True)
        text = "  ".join(f"{expert:3d}:{weight:.2f}" for expert, weight in chosen)
        out.print(f"{'' if token else 'experts':12}token {token}  {text}", soft_wrap=True)
    wrong = f"{errors['ids'].value:.0f} rows with wrong ids; " if "ids" in errors else ""
    worst = ", ".join(f"{name} {error.value:.1e}" for name, error in errors.items() if name != "ids")
    out.print(f"error       {wrong}worst row: {worst}")
    cycles = measure.cycles(subject, chip)
    out.print(f"time        {cycles:,} cycles = {cycles / chip.cycles_per_us:.1f} us, modelled for an Ascend {chip}")
    return row_of(subject.tokens, errors) | {"op": subject.op, "model": model, "modelled_cycles": cycles}
