"""`pypto-moe bench`."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import typer

from pypto_moe.interfaces.runtime.files import require_writable
from pypto_moe.tools.common import flags

ROUTED_TOKENS = (1, 16, 128, 1024)
DEFAULT_TOKENS = {"fused_experts": ROUTED_TOKENS, "moe_layer": ROUTED_TOKENS, "grouped_matmul_finalize_routing": (72,)}


def bench(
    op: flags.Op = "moe_fusion",
    model: flags.Model = None,
    tp: flags.Tp = None,
    ep: flags.Ep = None,
    quant: flags.Quant = "w8a8",
    routing: flags.Routing = "even",
    seed: flags.Seed = 0,
    tokens: flags.Tokens = None,
    gate_dtype: flags.GateDtype = None,
    input_dtype: flags.InputDtype = None,
    soc: flags.Soc = None,
    cores: flags.Cores = None,
    device: flags.Device = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON list in place of the table.")] = False,
    host: Annotated[bool, typer.Option("--host", help="Also time our Python code in an eager call.")] = False,
    plot: Annotated[Path | None, typer.Option(help="Draw cycles against tokens into this picture.")] = None,
    trace: Annotated[
        Path | None, typer.Option(help="Draw the modelled swimlane into this picture, with a Perfetto file.")
    ] = None,
    report: flags.Report = None,
) -> None:
    """Time an op at each token count: measured under graph replay on an NPU, and modelled without one."""
    from pypto_moe.interfaces.cpu import pool
    from pypto_moe.tools.bench import upstream
    from pypto_moe.tools.bench.rows import print_table, row_of
    from pypto_moe.tools.common import options
    from pypto_moe.tools.workloads import measure

    counts = options.token_counts(tokens) if tokens else [16] if trace else DEFAULT_TOKENS.get(op, upstream.TOKENS)
    model = options.model_name(op, model)
    subjects = [
        options.workload(op, model, count, tp, gate_dtype, ep, quant, input_dtype, routing, seed) for count in counts
    ]
    npu, chip = options.target(soc, device, cores)
    require_writable(plot, trace, trace and trace.with_suffix(".perfetto.json"), report)
    if plot or trace:
        from pypto_moe.tools.bench import pictures  # matplotlib is slow to import

        for path in filter(None, (plot, trace)):
            if path.suffix not in pictures.FORMATS:
                raise ValueError(f"a picture's name must end in {', '.join(pictures.FORMATS)}, got {path}")
    if trace and len(subjects) > 1:
        raise ValueError(f"--trace draws one run, so --tokens must be one count, got {tokens}")

    with options.progress() as progress, ThreadPoolExecutor(pool.MAX_WORKERS) as threads:
        # The current NPU belongs to this thread.
        results = (map if npu else threads.map)(lambda subject: row_of(subject, npu, chip), subjects)
        rows = [
            row
            | {
                "model": model,
                "options": subjects[0].parallelism,
                "gate_dtype": options.dtype_name(subjects[0].gate_dtype),
            }
            for row in progress.track(results, len(subjects), description=op)
        ]
    if host:
        rows = [
            row | {"host_us": round(measure.host_us(subject, npu, chip), 1)}
            for row, subject in zip(rows, subjects, strict=True)
        ]

    title = f"{op}, {model} {subjects[0].parallelism}"
    source = f"measured on an Ascend {chip}" if npu else f"modelled for an Ascend {chip}, not device time"
    if as_json:
        print(json.dumps(rows, indent=1))
    else:
        print_table(rows, f"{title}: {source}", chip)
    options.write_report(report, "bench", chip, rows)
    if plot:
        pictures.plot(rows, f"{title} ({source})", plot)
    if trace:
        perfetto = pictures.swimlane(measure.profiles(subjects[0], chip), chip, f"{title}, {counts[0]} tokens", trace)
        print(f"Wrote {trace} and {perfetto}", file=sys.stderr)
