"""`pypto-moe run`."""

from pathlib import Path
from typing import Annotated

import typer

from pypto_moe.tools.common import flags


def run(
    model: flags.Model = None,
    tp: flags.Tp = None,
    tokens: Annotated[int, typer.Option(help="Number of tokens.")] = 16,
    gate_dtype: flags.GateDtype = "fp32",
    checkpoint: Annotated[Path | None, typer.Option(help="Run a whole layer of this Hugging Face folder.")] = None,
    layer: Annotated[int | None, typer.Option(help="That layer's number.")] = None,
    quant: Annotated[str, typer.Option(help="For that layer: w8a8, or none for 16-bit weights.")] = "w8a8",
    seed: int = 0,
    device: flags.Device = None,
) -> None:
    """Run moe_fusion with seeded weights, or a checkpoint's layer, and compare. Uses the NPU if there is one."""
    from pypto_moe.tools.common.options import out
    from pypto_moe.tools.run.runs import run_fusion, run_layer

    if checkpoint is None:
        if layer is not None or quant != "w8a8":
            raise ValueError("--layer and --quant need --checkpoint")
        run_fusion(model, tp, tokens, gate_dtype, seed, device)
    elif layer is None:
        raise ValueError("--checkpoint needs --layer")
    elif (model, tp, gate_dtype) != (None, None, "fp32"):
        raise ValueError("--model, --tp and --gate-dtype describe seeded weights, so they cannot go with --checkpoint")
    else:
        run_layer(checkpoint, layer, quant, tokens, seed, device)
    out.print("OK          matches the reference", style="green")
