"""Argument groups and launch steps that several ops share."""

from typing import Any

import torch
from torch import Tensor

from pypto_moe.interfaces import checks, memory, tilings
from pypto_moe.interfaces.runtime import dispatch
from pypto_moe.interfaces.runtime.launch import Launch
from pypto_moe.kernels.tiling.problem import Problem


def check_gate_weight(gate_weight: Tensor, hidden: int, device: torch.device) -> int:
    """Returns the number of experts."""
    num_experts, _ = checks.tensor("gate_weight", gate_weight, checks.FP32_OR_BF16, ("E", hidden), device)
    checks.size("gate_weight", "rows (experts)", num_experts, checks.MAX_EXPERTS)
    return num_experts


def check_ffn(w13: Tensor, w13_scale: Tensor, w2: Tensor, w2_scale: Tensor, hidden: int, device: torch.device) -> None:
    intermediate, _ = checks.tensor("w2", w2, checks.INT8, ("I", hidden), device)
    checks.size("w2", "rows", intermediate, checks.MAX_WIDTH)
    checks.tensor("w13", w13, checks.INT8, (hidden, 2 * intermediate), device)
    checks.tensor("w13_scale", w13_scale, checks.FLOAT, (2 * intermediate,), device)
    checks.tensor("w2_scale", w2_scale, checks.FLOAT, (hidden,), device)


def topk_outputs(
    weights: Tensor | None, ids: Tensor | None, shape: tuple[int, int], device: torch.device
) -> tuple[Tensor, Tensor]:
    return (
        checks.output("topk_weights", weights, torch.float32, shape, device),
        checks.output("topk_ids", ids, torch.int32, shape, device),
    )


def gate_operands(hidden_states: Tensor, gate_weight: Tensor) -> str:
    if hidden_states.dtype != gate_weight.dtype:
        return "mixed"
    return "fp32" if gate_weight.dtype == torch.float32 else "half"


def optional_row(name: str, vector: Tensor | None, like: Tensor) -> Tensor:
    return dispatch.placeholder(like.device) if vector is None else memory.row(name, vector)


def ffn_tensors(w13: Tensor, w13_scale: Tensor, w2: Tensor, w2_scale: Tensor) -> dict[str, Tensor]:
    return {
        "w13": memory.weight("w13", w13),
        "w13_scale": memory.row("w13_scale", w13_scale),
        "w2": memory.weight("w2", w2),
        "w2_scale": memory.row("w2_scale", w2_scale),
    }


def launch_rowwise(
    problem: Problem,
    tensors: dict[str, Tensor],
    num_outputs: int,
    *config: Any,
    weights: tuple[int, ...] = (),
    may_overlap: bool = True,
) -> None:
    """Launch a kernel whose first tensor and whose outputs, which come last, have a row for each token."""
    values = tuple(tensors.values())
    if may_overlap:
        memory.require_disjoint(tuple(tensors), values, num_outputs)
    outputs = tuple(range(len(values) - num_outputs, len(values)))
    tiling = tilings.choose(dispatch.target_soc(values[0]), problem).tiling
    values += (dispatch.steering(values[0].device),)
    dispatch.run(Launch(problem.op, values, outputs, (*config, tiling), problem, weights, (0, *outputs)))


def optional_matrix(name: str, matrix: Tensor | None, like: Tensor) -> Tensor:
    return dispatch.placeholder(like.device) if matrix is None else memory.dense(name, matrix)


def running_totals(values: Tensor, mask_to_map: bool) -> Tensor:
    totals = torch.empty_like(values)
    dispatch.run(Launch("running_totals", (values, totals), (1,), (mask_to_map,), plans=True))
    return totals


def require_values_within(name: str, values: Tensor, least: int, most: int) -> None:
    """For CPU tensors only: this reads values."""
    outside = values[(values < least) | (values > most)]
    if len(outside):
        raise ValueError(f"{name} must hold values from {least} to {most}, got {outside[0].item()}")
