"""Options and output that the commands share."""

import json
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from pypto_moe.interfaces import checks
from pypto_moe.interfaces.model_config import MoEConfig
from pypto_moe.interfaces.runtime import npu
from pypto_moe.interfaces.runtime.files import write_atomically
from pypto_moe.tools.common import environment
from pypto_moe.tools.workloads import WORKLOADS, device
from pypto_moe.tools.workloads.base import Workload
from pypto_moe.tools.workloads.presets import GROUPED_MATMUL, PRESETS, find_model
from pypto_moe.tools.workloads.routed import SCHEMES, FusedExperts, GroupedMatmul, Routed

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

Op = Annotated[str, typer.Option(help=f"One of {', '.join(WORKLOADS)}.")]
Model = Annotated[str | None, typer.Option(help=f"One of {', '.join(PRESETS)}, or a config.json. Default: glm-4.5.")]
Tp = Annotated[
    int | None, typer.Option(help="Tensor-parallel size, which divides I. Default: 8, and 1 for routed experts.")
]
Ep = Annotated[int | None, typer.Option(help="Expert-parallel size, which divides E. Default for fused_experts: 8.")]
Quant = Annotated[
    str, typer.Option(help=f"For fused_experts: {', '.join(SCHEMES)}. For the grouped matmul: w8a8, w4a8.")
]
Tokens = Annotated[str | None, typer.Option(help="Token counts, separated by commas.")]
GateDtype = Annotated[str, typer.Option(help="Type of the gate weight: fp32 or bf16.")]
InputDtype = Annotated[
    str | None, typer.Option(help="Type of the hidden states. Default: bf16, and the weight's type for gate.")
]
Soc = Annotated[str | None, typer.Option(help="Model this chip, 910 or 950, on the CPU even if there is an NPU.")]
Device = Annotated[int | None, typer.Option(help="Index of the NPU. Default: TILE_FWK_DEVICE_ID, or 0.")]
Report = Annotated[Path | None, typer.Option(help="Write the results and all versions to this JSON file.")]

out = Console(highlight=False, markup=False, width=None if Console().is_terminal else 160)


def progress() -> Progress:
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    console = Console(stderr=True, highlight=False, markup=False)
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


def token_counts(text: str) -> list[int]:
    try:
        return [int(word) for word in text.split(",")]
    except ValueError:
        raise ValueError(f"--tokens must be whole numbers separated by commas, got {text!r}") from None


def workload(
    op: str,
    model: str | MoEConfig | None,
    tokens: int,
    tp: int | None,
    gate_dtype: str = "fp32",
    ep: int | None = None,
    quant: str = "w8a8",
    dtype: str | None = None,
) -> Workload:
    """The workload that these options name. Routed experts are whole by default, and the shared one is an eighth."""
    checks.one_of("--op", op, tuple(WORKLOADS))
    checks.one_of("--gate-dtype", gate_dtype, ("fp32", "bf16"))
    kind, shape = WORKLOADS[op], model if isinstance(model, MoEConfig) else find_model(model_name(op, model))
    checks.one_of(f"--quant for {op}", quant, kind.quants)
    # On its own, the gate takes hidden states of its weight's type, as upstream's does.
    dtype = dtype or (gate_dtype if op == "gate" else "bf16")
    checks.one_of(f"--input-dtype for {op}", dtype, tuple(DTYPES) if op == "gate" else ("bf16", "fp16"))
    if issubclass(kind, Routed):
        ranks = ep if ep is not None else 8 if kind is FusedExperts and shape.experts % 8 == 0 else 1
        return kind(shape, tokens, 1 if tp is None else tp, DTYPES[dtype], ep=ranks, quant=quant)
    if ep is not None:
        raise ValueError(f"--ep divides routed experts, which {op} does not compute")
    return kind(shape, tokens, 8 if tp is None else tp, DTYPES[dtype], DTYPES[gate_dtype])


def model_name(op: str, model: str | None) -> str:
    return model or (GROUPED_MATMUL if op == GroupedMatmul.op else "glm-4.5")


def target(soc: str | None, index: int | None) -> tuple[torch.device | None, str]:
    """The NPU to run on, or None for the CPU tools, and the chip either way."""
    if soc is not None:
        checks.one_of("--soc", soc, ("910", "950"))
        if index is not None:
            raise ValueError("--soc models a chip on the CPU and --device runs on one: give only one of them")
        return None, soc
    found = device.find(index)
    return found, npu.soc() if found else "910"


def require_writable(*paths: Path | None) -> None:
    """Fail before the work, not after it."""
    for path in filter(None, paths):
        if path.is_dir() or not next(parent for parent in path.absolute().parents if parent.exists()).is_dir():
            raise ValueError(f"cannot write the file {path}: it is a folder, or lies under a file")


def write_report(path: Path | None, command: str, soc: str, results: list[dict[str, Any]]) -> None:
    if path:
        report = {"format": 1, "command": command, "soc": soc, "versions": environment.versions(), "results": results}
        strict = json.loads(json.dumps(report), parse_constant=str)  # JSON has no NaN
        write_atomically(path, json.dumps(strict, indent=1).encode())
