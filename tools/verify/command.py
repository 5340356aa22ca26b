"""`pypto-moe verify`."""

import dataclasses
import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, NamedTuple

import torch
import typer

from pypto_moe.interfaces import checks
from pypto_moe.interfaces.runtime.cpu import host, pool, toolchain
from pypto_moe.interfaces.runtime.launch import Launch
from pypto_moe.tools.common import options
from pypto_moe.tools.common.options import out
from pypto_moe.tools.verify import verification
from pypto_moe.tools.verify.verification import Verdict
from pypto_moe.tools.workloads import WORKLOADS
from pypto_moe.tools.workloads import device as device_tools
from pypto_moe.tools.workloads.base import Workload
from pypto_moe.tools.workloads.presets import PRESETS, TP_SIZES


class Variant(NamedTuple):
    label: str
    workload: Workload
    nz: bool


def _identity(launch: Launch, nz: bool) -> tuple[Any, ...]:
    tensors = tuple((tensor.dtype, tensor.shape) for tensor in launch.tensors)
    return launch.kernel, launch.config, tensors, nz and any(host.fits_nz(launch.tensors[i]) for i in launch.weights)


def variants(
    ops: list[str],
    models: list[str | None],
    tps: list[int | None],
    counts: list[int] | None,
    every_type: bool,
    soc: str,
) -> Iterator[Variant]:
    """One workload for each distinct compiled kernel."""
    seen = set()
    for op, model, tp in itertools.product(ops, models, tps):
        checks.one_of("--op", op, tuple(WORKLOADS))
        kind = WORKLOADS[op]
        types = itertools.product(kind.quants, ("fp32", "bf16"), ("bf16", "fp16"), (True, False))
        for (quant, gate_dtype, dtype, nz), count in itertools.product(
            types if every_type else [next(types)], counts or kind.token_ranges
        ):
            subject = options.workload(op, model, count, tp, gate_dtype, quant=quant, dtype=dtype)
            subject = dataclasses.replace(subject.for_verifying(), tokens=count) if counts else subject.for_verifying()
            key = tuple(_identity(launch, nz) for launch in subject.launches(soc))
            if key not in seen:
                seen.add(key)
                details = f" {dtype} gate={gate_dtype} {'NZ' if nz else 'ND'}" if every_type else ""
                label = f"{op} {options.model_name(op, model)} {subject.parallelism} T={subject.tokens}{details}"
                yield Variant(label, subject, nz)


def _on_npu(variant: Variant, index: int, verdict: Verdict) -> Verdict:
    target = device_tools.find(index)
    assert target is not None
    return verification.on_device(variant.workload, target, variant.nz, verdict)


def _check(variant: Variant, npu: torch.device | None, soc: str) -> dict[str, Any]:
    label, subject, nz = variant
    if npu is None:
        verdict = verification.on_host(subject, soc, nz)
    else:
        verdict = verification.before_device(subject, soc, nz)
        try:
            verdict = verification.in_own_process(_on_npu, variant, npu.index, verdict)
        except RuntimeError as error:
            verdict.failures.append(f"the process that ran it on {npu} ended: {error}")
    return {"variant": label, "ran_on": "device" if npu else "host", **dataclasses.asdict(verdict)}


def verify(
    op: Annotated[str | None, typer.Option(help=f"One of {', '.join(WORKLOADS)}. Default: all.")] = None,
    model: Annotated[str | None, typer.Option(help="Default: glm-4.5, or every preset with --all.")] = None,
    tp: Annotated[int | None, typer.Option(help="Default: as for bench, or every size with --all.")] = None,
    tokens: options.Tokens = None,
    everything: Annotated[bool, typer.Option("--all", help="Every preset, --tp, type and weight layout.")] = False,
    soc: options.Soc = None,
    device: options.Device = None,
    report: options.Report = None,
) -> None:
    """Check each kernel variant: against torch_npu on an NPU; without one, by interpreter, rules and emulator."""
    npu, chip = options.target(soc, device)
    options.require_writable(report)
    models: list[str | None] = [*PRESETS] if everything and not model else [model]
    tps: list[int | None] = [*TP_SIZES] if everything and tp is None else [tp]
    counts = options.token_counts(tokens) if tokens else None
    selection = list(variants([op] if op else list(WORKLOADS), models, tps, counts, everything, chip))
    if not npu:
        toolchain.require_supported_pypto()
        toolchain.interpreter_library()
    out.print(f"Verifying {len(selection)} variants " + (f"on {npu}" if npu else f"for an Ascend {chip}, on the CPU"))
    if reason := verification.why_not_emulated(chip):
        out.print(f"The generated code is inspected, but not emulated. {reason}", soft_wrap=True)

    rows: list[dict[str, Any]] = []
    options.write_report(report, "verify", chip, rows)
    threads = ThreadPoolExecutor(pool.MAX_WORKERS)
    try:
        for row in (map if npu else threads.map)(lambda variant: _check(variant, npu, chip), selection):
            rows.append(row)
            options.write_report(report, "verify", chip, rows)  # a chip that hangs must not take these with it
            notes = [f"error {max(row['errors'].values()):.1e}"] if row["errors"] else []
            notes += [f"workspace {row['workspace_bytes'] / 1e6:.1f} MB"] if row["workspace_bytes"] is not None else []
            notes.append(f"checked by {' + '.join(row['checks']) or 'nothing'}")
            state = "FAIL" if row["failures"] else "ok  "
            out.print(f"[{len(rows):3}/{len(selection)}] {state} {row['variant']}: {', '.join(notes)}", soft_wrap=True)
            for failure in row["failures"][:10]:
                out.print(f"          {failure}", style="red", soft_wrap=True)
    finally:
        threads.shutdown(cancel_futures=True)
    failed = sum(bool(row["failures"]) for row in rows)
    out.print(f"{len(rows) - failed} variants passed, {failed} failed")
    if failed:
        raise typer.Exit(1)
