"""`pypto-moe run`."""

import time
from typing import Annotated

import typer

from pypto_moe.tools import accuracy, measure
from pypto_moe.tools.commands import options
from pypto_moe.tools.commands.options import out
from pypto_moe.tools.device import replay_us
from pypto_moe.tools.presets import find_model
from pypto_moe.tools.workloads.base import CYCLES_PER_US

SHOWN_TOKENS = 4


def run(
    model: options.Model = None,
    tp: options.Tp = None,
    tokens: Annotated[int, typer.Option(help="Number of tokens.")] = 16,
    gate_dtype: options.GateDtype = "fp32",
    seed: int = 0,
    device: options.Device = None,
) -> None:
    """Run moe_fusion with seeded weights, on the NPU if there is one, and compare it with the reference."""
    model = options.model_name("moe_fusion", model)
    shape = find_model(model)
    subject = options.workload("moe_fusion", shape, tokens, tp, gate_dtype)
    npu, soc = options.target(None, device)
    on_host = subject.arguments(seed)
    arguments = subject.to_device(on_host, npu or "cpu")
    sizes = f"H={shape.hidden}, E={shape.experts}, K={shape.top_k}, I={len(on_host['w2'])}"
    out.print(f"moe_fusion  {model} {subject.parallelism} ({sizes}), {tokens} tokens")

    started = time.perf_counter()
    weights, ids, _ = result = [tensor.cpu() for tensor in subject.call(arguments)]
    place = f"{npu} (Ascend {soc})" if npu else "the CPU, in PyPTO's interpreter"
    out.print(f"ran on      {place}; the first call took {time.perf_counter() - started:.1f} s")
    for token in range(min(tokens, SHOWN_TOKENS)):
        chosen = "  ".join(f"{i:3d}:{w:.2f}" for i, w in zip(ids[token].tolist(), weights[token].tolist(), strict=True))
        out.print(f"{'' if token else 'experts':12}token {token}  {chosen}", soft_wrap=True)

    errors = subject.check(on_host, result)
    out.print(
        f"error       {errors['ids'].value:.0f} rows with wrong ids; worst row: "
        f"weights {errors['weights'].value:.1e}, FFN {errors['ffn'].value:.1e}"
    )
    if failures := accuracy.failures(errors):
        out.print(f"MISMATCH    {'; '.join(failures)}", style="red")
        raise typer.Exit(1)
    if npu:
        out.print(f"time        {replay_us(lambda: subject.call(arguments)):.1f} us, measured under graph replay")
    else:
        cycles = measure.cycles(subject)
        out.print(f"time        {cycles:,} cycles = {cycles / CYCLES_PER_US:.1f} us, modelled for an Ascend 910B1")
    out.print("OK          matches the reference", style="green")
