"""`pypto-moe verify`."""

import dataclasses
import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, NamedTuple

import torch
import typer

from pypto_moe.interfaces.runtime import cpu, pool, toolchain
from pypto_moe.interfaces.runtime.launch import Launch
from pypto_moe.kernels.tiling.problem import BUCKETS
from pypto_moe.tools import verification
from pypto_moe.tools.commands import options
from pypto_moe.tools.commands.options import out
from pypto_moe.tools.presets import PRESETS, TP_SIZES, find_model
from pypto_moe.tools.workloads import WORKLOADS
from pypto_moe.tools.workloads.base import Workload


class Variant(NamedTuple):
    label: str
    workload: Workload
    nz: bool


def _identity(launch: Launch, nz: bool) -> tuple[Any, ...]:
    tensors = tuple((tensor.dtype, tensor.shape) for tensor in launch.tensors)
    return launch.kernel, launch.config, tensors, nz and any(cpu.fits_nz(launch.tensors[i]) for i in launch.weights)


def variants(
    ops: list[str], models: list[str], tps: list[int], counts: list[int] | None, every_type: bool, soc: str
) -> Iterator[Variant]:
    """One workload for each distinct compiled kernel."""
    types = [("fp32", "bf16", True)]
    if every_type:
        types = list(itertools.product(("fp32", "bf16"), ("bf16", "fp16"), (True, False)))
    seen = set()
    for op, model, tp, (gate_dtype, dtype, nz), count in itertools.product(ops, models, tps, types, counts or BUCKETS):
        subject = options.workload(op, find_model(model), count, tp, gate_dtype, dtype=options.DTYPES[dtype])
        subject = subject if counts else subject.for_verifying()
        key = tuple(_identity(launch, nz) for launch in subject.launches(soc))
        if key not in seen:
            seen.add(key)
            details = f" {dtype} gate={gate_dtype} {'NZ' if nz else 'ND'}" if every_type else ""
            yield Variant(f"{op} {model} --tp {tp} T={subject.tokens}{details}", subject, nz)


def _check(variant: Variant, npu: torch.device | None, soc: str) -> dict[str, Any]:
    label, subject, nz = variant
    verdict = verification.on_device(subject, npu, nz) if npu else verification.on_host(subject, soc, nz)
    return {"variant": label, "ran_on": "device" if npu else "host", **dataclasses.asdict(verdict)}


def verify(
    op: Annotated[str | None, typer.Option(help=f"One of {', '.join(WORKLOADS)}. Default: all.")] = None,
    model: Annotated[str | None, typer.Option(help="Default: glm-4.5, or every preset with --all.")] = None,
    tp: Annotated[int | None, typer.Option(help="Default: 8, or every size with --all.")] = None,
    tokens: options.Tokens = None,
    everything: Annotated[bool, typer.Option("--all", help="Every preset, --tp, type and weight layout.")] = False,
    soc: options.Soc = None,
    device: options.Device = None,
    report: options.Report = None,
) -> None:
    """Check each kernel variant: against torch_npu on an NPU; without one, by compiler, interpreter and chip rules."""
    npu, chip = options.target(soc, device)
    options.require_writable(report)
    models = [model] if model else list(PRESETS) if everything else ["glm-4.5"]
    tps = [tp] if tp is not None else list(TP_SIZES) if everything else [8]
    counts = options.token_counts(tokens) if tokens else None
    selection = list(variants([op] if op else list(WORKLOADS), models, tps, counts, everything, chip))
    if not npu:
        toolchain.require_supported_pypto()
        toolchain.interpreter_library()
    out.print(f"Verifying {len(selection)} variants " + (f"on {npu}" if npu else f"for an Ascend {chip}, on the CPU"))

    rows: list[dict[str, Any]] = []
    threads = ThreadPoolExecutor(pool.MAX_WORKERS)
    try:
        for row in (map if npu else threads.map)(lambda variant: _check(variant, npu, chip), selection):
            rows.append(row)
            notes = [f"error {max(row['errors'].values()):.1e}"] if row["errors"] else []
            notes += [f"workspace {row['workspace_bytes'] / 1e6:.1f} MB"] if row["workspace_bytes"] is not None else []
            state = "FAIL" if row["failures"] else "ok  "
            out.print(f"[{len(rows):3}/{len(selection)}] {state} {row['variant']}: {', '.join(notes)}", soft_wrap=True)
            for failure in row["failures"][:10]:
                out.print(f"          {failure}", style="red", soft_wrap=True)
    finally:
        threads.shutdown(cancel_futures=True)
        options.write_report(report, "verify", chip, rows)
    failed = sum(bool(row["failures"]) for row in rows)
    out.print(f"{len(rows) - failed} variants passed, {failed} failed")
    if failed:
        raise typer.Exit(1)
