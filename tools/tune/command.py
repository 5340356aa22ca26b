"""`pypto-moe tune`."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

import typer

from pypto_moe.interfaces.runtime.files import require_writable, user_table_path
from pypto_moe.tools.common import flags

Size = Annotated[int | None, typer.Option(min=1, help="Use this size in place of the model's own.")]


def tune(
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
    hidden: Size = None,
    experts: Size = None,
    intermediate: Size = None,
    soc: flags.Soc = None,
    cores: flags.Cores = None,
    device: flags.Device = None,
    budget: Annotated[
        float, typer.Option(min=0, help="Seconds for all searches. Checking the winners comes on top.")
    ] = 600,
    trials: Annotated[
        int, typer.Option(min=1, help="Most tilings to try for each token range, earlier runs included.")
    ] = 60,
    table: Annotated[Path | None, typer.Option(help="The file to update. Default: the one that the ops read.")] = None,
    show: Annotated[bool, typer.Option("--show", help="Only print the tilings that calls get now.")] = False,
) -> None:
    """Search for faster tilings, by replay time on an NPU and by the cost model without one. Run it again to resume."""
    from pypto_moe.interfaces.runtime import tilings
    from pypto_moe.tools.common import options, presets
    from pypto_moe.tools.common.options import out
    from pypto_moe.tools.tune.session import tune_all

    sizes: dict[str, Any] = {"hidden": hidden, "experts": experts, "intermediate": intermediate}
    model = options.model_name(op, model)
    shape = dataclasses.replace(presets.find_model(model), **{name: size for name, size in sizes.items() if size})
    gate_dtype = gate_dtype or presets.gate_dtype(model)
    kind = options.workload(op, shape, 1, tp, gate_dtype, ep, quant, input_dtype, routing, seed)
    ends = [min(most, 2048) for most, is_eager in kind.own_ranges() if not is_eager]
    counts = options.token_counts(tokens) if tokens else ends
    npu, chip = options.target(soc, device, cores, times_stock=False)
    jobs = {}
    for count in counts:
        subject = dataclasses.replace(kind, tokens=count)
        for launch in subject.launches(chip):
            if launch.problem:
                jobs[launch.problem] = subject.for_tuning(launch.problem)
    if show:
        for problem in jobs:
            choice = tilings.choose(chip, problem)
            out.print(f"{problem} ({choice.origin})\n  {choice.settings()}", soft_wrap=True)
        return

    path = table or user_table_path()
    require_writable(path)
    if not tune_all(jobs, npu, chip, trials, budget, path):
        raise typer.Exit(1)
    out.print(f"The tilings are in {path}", soft_wrap=True)
