"""The kernel variants that the flags select, and the check of one."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from pypto_moe.interfaces.cpu import host
from pypto_moe.interfaces.ops import checks
from pypto_moe.interfaces.runtime.launch import Launch
from pypto_moe.kernels.chips import Chip
from pypto_moe.tools.common import options
from pypto_moe.tools.verify import verification
from pypto_moe.tools.verify.verification import Verdict
from pypto_moe.tools.workloads import WORKLOADS, FusedExperts, MoeFusion, MoeLayer
from pypto_moe.tools.workloads import device as device_tools
from pypto_moe.tools.workloads.base import Workload
from pypto_moe.tools.workloads.routed import Routed

LAYER_TP = 8  # with no --tp, its experts would be spread over ranks, and it would not be one launch


class Variant(NamedTuple):
    label: str
    workload: Workload
    nz: bool


def _identity(launch: Launch, nz: bool) -> tuple[Any, ...]:
    tensors = tuple((tensor.dtype, tensor.shape) for tensor in launch.arguments())
    return launch.kernel, *launch.keywords.values(), tensors, host.nz_weights(launch, nz)


def _options(form: Workload) -> str:
    shown = {
        " transposed": form.transposed,
        " with logits": isinstance(form, MoeFusion) and form.gives_logits,
        f" hashed by {form.index_dtype}": form.model.hash_vocabulary,
    }
    return "".join(text for text, is_set in shown.items() if is_set)


def variants(
    ops: list[str],
    models: list[str | None],
    tps: list[int | None],
    counts: list[int] | None,
    every_type: bool,
    chip: Chip,
    ep: int | None = None,
) -> Iterator[Variant]:
    """One workload for each distinct compiled kernel."""
    seen = set()
    for op, model, tp in itertools.product(ops, models, tps):
        checks.one_of("--op", op, tuple(WORKLOADS))
        kind = WORKLOADS[op]
        gates = ("fp32", "bf16") if every_type else (None,)
        types = itertools.product(kind.quants_for(chip), gates, ("bf16", "fp16"), (True, False))
        sizes = [(count, False) for count in counts] if counts else kind.own_ranges()
        tp = LAYER_TP if kind is MoeLayer and tp is None and ep is None else tp
        if kind is FusedExperts and tp == 1 and len(tps) > 1:
            tp = None  # so that whole experts are spread over ranks, as in a server
        ranks = ep if issubclass(kind, Routed) or len(ops) == 1 else None
        for (quant, gate_dtype, dtype, nz), (count, is_eager) in itertools.product(
            types if every_type else [next(types)], sizes
        ):
            subject = options.workload(op, model, count, tp, gate_dtype, ranks, quant, dtype)
            subject = subject if counts else dataclasses.replace(subject, is_eager=is_eager).for_verifying()
            for form in subject.forms() if every_type else [subject]:
                key = tuple(_identity(launch, nz) for launch in form.launches(chip))
                if key not in seen:
                    seen.add(key)
                    details = f" {dtype} gate={gate_dtype} {'NZ' if nz else 'ND'}{_options(form)}" if every_type else ""
                    label = f"{op} {options.model_name(op, model)} {form.parallelism} T={form.tokens}{details}"
                    yield Variant(label + " eager" * is_eager, form, nz)


def _on_npu(variant: Variant, index: int, verdict: Verdict) -> Verdict:
    target = device_tools.find(index)
    assert target is not None
    return verification.on_device(variant.workload, target, variant.nz, verdict)


def check(variant: Variant, npu: torch.device | None, chip: Chip) -> dict[str, Any]:
    label, subject, nz = variant
    if npu is None:
        verdict = verification.on_host(subject, chip, nz)
    else:
        verdict = verification.before_device(subject, chip, nz)
        try:
            verdict = verification.in_own_process(_on_npu, variant, npu.index, verdict)
        except RuntimeError as error:
            verdict.failures.append(f"the process that ran it on {npu} ended: {error}")
    row = {"variant": label, "ran_on": "device" if npu else "host", **dataclasses.asdict(verdict)}
    return row | {"no_golden": subject.why_no_golden} if npu and subject.why_no_golden else row
