"""`pypto-moe run`."""

from typing import Annotated

import typer

from pypto_moe.interfaces.runtime.files import require_writable
from pypto_moe.tools.common import flags


def run(
    model: flags.Model = None,
    tp: flags.Tp = None,
    ep: flags.Ep = None,
    tokens: Annotated[
        str | None, typer.Option(help="Token counts, separated by commas. Default: 1,16,64 on an NPU, and else 16.")
    ] = None,
    gate_dtype: flags.GateDtype = None,
    checkpoint: Annotated[
        str | None, typer.Option(help="Run a whole layer of this Hugging Face folder or hub id.")
    ] = None,
    layer: Annotated[int | None, typer.Option(help="Number of the checkpoint's layer to run.")] = None,
    quant: flags.Quant = "w8a8",
    seed: Annotated[int, typer.Option(help="Seed for the random weights and tokens.")] = 0,
    op: Annotated[str, typer.Option(help=f"One of {flags.OPS}.")] = "moe_fusion",
    soc: flags.Soc = None,
    device: flags.Device = None,
    report: flags.Report = None,
) -> None:
    """Check an op, or a checkpoint's layer. On an NPU, also check the installation and time the op beside stock ops."""
    from pypto_moe.interfaces.ops import checks
    from pypto_moe.tools.common import options
    from pypto_moe.tools.run import on_chip, runs

    if checkpoint is None and layer is not None:
        raise ValueError("--layer needs --checkpoint")
    if checkpoint is not None and layer is None:
        raise ValueError("--checkpoint needs --layer")
    if checkpoint is not None and (model, tp, ep, gate_dtype, op) != (None, None, None, None, "moe_fusion"):
        raise ValueError(
            "--model, --op, --tp, --ep and --gate-dtype describe random weights, so they cannot go with --checkpoint"
        )
    checks.integer("--seed", seed, -(2**63), 2**63 - 1)
    require_writable(report)
    counts = options.token_counts(tokens) if tokens else None
    npu, chip = options.target(soc, device, times_stock=checkpoint is None)
    if checkpoint is not None and layer is not None:
        rows = [runs.run_layer(checkpoint, layer, quant, count, seed, npu, chip) for count in counts or [16]]
        is_right = runs.conclude(rows, chip, report)
    else:
        name = options.model_name(op, model)
        subjects = [
            options.workload(op, name, count, tp, gate_dtype, ep, quant)
            for count in counts or (on_chip.TOKENS if npu else [16])
        ]
        if npu:
            is_right = on_chip.run(subjects, name, seed, npu, chip, report)
        else:
            is_right = runs.conclude([runs.run_op(subject, name, seed, chip) for subject in subjects], chip, report)
    if not is_right:
        raise typer.Exit(1)
