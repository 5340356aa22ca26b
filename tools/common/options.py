"""What the shared flags select, and the output that the commands share."""

import json
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from pypto_moe.interfaces.model.config import MoEConfig
from pypto_moe.interfaces.ops import checks
from pypto_moe.interfaces.runtime import environment, npu, targets
from pypto_moe.interfaces.runtime.files import write_atomically
from pypto_moe.kernels.chips import CHIPS, MODELS, Chip
from pypto_moe.tools.common import presets
from pypto_moe.tools.common.names import GROUPED_MATMUL
from pypto_moe.tools.workloads import WORKLOADS, Gate, SharedExpert, device, vllm_kernels
from pypto_moe.tools.workloads.base import Workload
from pypto_moe.tools.workloads.routed import FusedExperts, GroupedMatmul, Routed

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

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
    gate_dtype: str | None = None,
    ep: int | None = None,
    quant: str = "w8a8",
    dtype: str | None = None,
    routing: str = "even",
    seed: int = 0,
) -> Workload:
    """The workload that these options name. Routed experts are whole by default, and the shared one is an eighth."""
    checks.one_of("--op", op, tuple(WORKLOADS))
    kind, shape = WORKLOADS[op], model if isinstance(model, MoEConfig) else presets.find_model(model_name(op, model))
    if gate_dtype is None:  # sizes alone name no family
        gate_dtype = "bf16" if isinstance(model, MoEConfig) else presets.gate_dtype(model_name(op, model))
    checks.one_of("--gate-dtype", gate_dtype, ("fp32", "bf16"))
    checks.one_of(f"--quant for {op}", quant, kind.quants)
    # On its own, the gate takes hidden states of its weight's type, as upstream's does.
    dtype = dtype or (gate_dtype if op == "gate" else "bf16")
    checks.one_of(f"--input-dtype for {op}", dtype, tuple(DTYPES) if op == "gate" else ("bf16", "fp16"))
    if shape.top_k > shape.experts and kind not in (Gate, SharedExpert):
        raise ValueError(
            f"the model sends each token to {shape.top_k} experts, and there are only {shape.experts}. Give --experts "
            f"{shape.top_k} or more, or a --model whose config.json has a smaller num_experts_per_tok."
        )
    if issubclass(kind, Routed):
        is_spread = issubclass(kind, FusedExperts) and tp is None  # a server divides its experts in only one way
        ranks = ep if ep is not None else 8 if is_spread and shape.experts % 8 == 0 else 1
        types = DTYPES[dtype], DTYPES[gate_dtype]
        return kind(shape, tokens, 1 if tp is None else tp, *types, quant, ep=ranks, routing=routing, seed=seed)
    if (routing, seed) != ("even", 0):
        raise ValueError(f"--routing and --seed draw the tokens of routed experts, which {op} does not compute")
    if ep is not None:
        raise ValueError(f"--ep divides routed experts, which {op} does not compute")
    return kind(shape, tokens, 8 if tp is None else tp, DTYPES[dtype], DTYPES[gate_dtype], quant)


def model_name(op: str, model: str | None) -> str:
    return model or (GROUPED_MATMUL if op == GroupedMatmul.op else "glm-4.5")


def dtype_name(dtype: torch.dtype) -> str:
    return next(name for name, known in DTYPES.items() if known == dtype)


def _modelled_chip(soc: str, cores: int | None) -> Chip:
    if soc in CHIPS:
        return CHIPS[soc].with_cores(cores or CHIPS[soc].cube_cores)
    if (chip := MODELS.get(soc.upper().removeprefix("ASCEND"))) is None:
        raise ValueError(f"--soc must be {', '.join(CHIPS)} or one of {', '.join(MODELS)}, got {soc!r}")
    if cores not in (None, chip.cube_cores):
        raise ValueError(f"a {soc} has {chip.cube_cores} cube cores, and --cores is {cores}: give only one of them")
    return chip


def target(
    soc: str | None, index: int | None, cores: int | None = None, times_stock: bool = True
) -> tuple[torch.device | None, Chip]:
    """The NPU to run on, or None for the CPU tools, and the chip either way."""
    if soc is not None or cores is not None:
        chip = _modelled_chip(soc or targets.default_chip().name, cores)
        if index is not None:
            raise ValueError(
                "--soc and --cores model a chip on the CPU, and --device runs on one: give only one of them"
            )
        return None, chip
    if times_stock and npu.is_expected() and not npu.why_unreachable():
        vllm_kernels.announce()
    found = device.find(index)
    return found, npu.chip() if found else targets.default_chip()


def write_report(path: Path | None, command: str, chip: Chip, results: list[dict[str, Any]], **more: Any) -> None:
    if path:
        report = {
            "format": 1,
            "command": command,
            "soc": chip.name,
            "cube_cores": chip.cube_cores,
            "versions": environment.versions(),
            **more,
            "results": results,
        }
        strict = json.loads(json.dumps(report), parse_constant=str)  # JSON has no NaN
        write_atomically(path, json.dumps(strict, indent=1).encode())
