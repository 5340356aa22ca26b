"""`pypto-moe verify`."""

from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any

import typer

from pypto_moe.interfaces.runtime.files import require_writable
from pypto_moe.tools.common import flags


def verify(
    op: Annotated[str | None, typer.Option(help=f"One of {flags.OPS}. Default: all.")] = None,
    model: Annotated[
        str | None, typer.Option(help="A preset or a config.json. Default: glm-4.5, or every preset with --all.")
    ] = None,
    tp: Annotated[
        int | None,
        typer.Option(
            help="Tensor-parallel ranks. Default: as for bench but 8 for moe_layer, or every size with --all."
        ),
    ] = None,
    ep: Annotated[
        int | None, typer.Option(help="Expert-parallel ranks. Default: 8 for fused_experts without --tp, else 1.")
    ] = None,
    tokens: flags.Tokens = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Check every preset, --tp, type and weight layout.")
    ] = False,
    soc: flags.Soc = None,
    device: flags.Device = None,
    report: flags.Report = None,
) -> None:
    """Check each kernel variant: against torch_npu on an NPU; without one, by interpreter, rules and emulator."""
    from pypto_moe.interfaces.cpu import pool, toolchain
    from pypto_moe.interfaces.cpu.emulator import requirements
    from pypto_moe.tools.common import options
    from pypto_moe.tools.common.names import TP_SIZES
    from pypto_moe.tools.common.options import out
    from pypto_moe.tools.common.presets import PRESETS
    from pypto_moe.tools.verify.variants import check, variants
    from pypto_moe.tools.workloads import WORKLOADS
    from pypto_moe.tools.workloads.device import require_graphs

    npu, chip = options.target(soc, device, times_stock=False)
    require_writable(report)
    if npu:
        require_graphs()
    models: list[str | None] = [*PRESETS] if everything and not model else [model]
    tps: list[int | None] = [*TP_SIZES] if everything and tp is None else [tp]
    counts = options.token_counts(tokens) if tokens else None
    selection = list(variants([op] if op else list(WORKLOADS), models, tps, counts, everything, chip, ep))
    if not npu:
        toolchain.interpreter_library()
    out.print(f"Verifying {len(selection)} variants " + (f"on {npu}" if npu else f"for an Ascend {chip}, on the CPU"))
    if reason := requirements.missing():
        out.print(f"The generated code is inspected, but not emulated. {reason}", soft_wrap=True)

    rows: list[dict[str, Any]] = []
    options.write_report(report, "verify", chip, rows)
    threads = ThreadPoolExecutor(pool.MAX_WORKERS)
    try:
        for row in (map if npu else threads.map)(lambda variant: check(variant, npu, chip), selection):
            rows.append(row)
            options.write_report(report, "verify", chip, rows)  # a chip that hangs must not take these with it
            notes = [f"error {max(row['errors'].values()):.1e}"] if row["errors"] else []
            notes += [f"workspace {row['workspace_bytes'] / 1e6:.1f} MB"] if row["workspace_bytes"] is not None else []
            notes.append(f"checked by {' + '.join(row['checks']) or 'nothing'}")
            state = "FAIL" if row["failures"] else "ok  "
            out.print(f"[{len(rows):3}/{len(selection)}] {state} {row['variant']}: {', '.join(notes)}", soft_wrap=True)
            if "no_golden" in row:
                out.print(f"          Compared with the reference alone: {row['no_golden']}", soft_wrap=True)
            for failure in row["failures"][:10]:
                out.print(f"          {failure}", style="red", soft_wrap=True)
    finally:
        threads.shutdown(cancel_futures=True)
    failed = [f"{row['variant']} ({row['failures'][0].splitlines()[0][:200]})" for row in rows if row["failures"]]
    names = f": {'; '.join(failed)}" if failed else ""
    out.print(f"{len(rows) - len(failed)} variants passed, {len(failed)} failed{names}", soft_wrap=True)
    if failed:
        raise typer.Exit(1)
