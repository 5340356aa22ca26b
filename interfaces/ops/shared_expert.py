"""The shared expert's arguments, which `ffn_shared_expert_quant` and `moe_fusion` share."""

import torch
from torch import Tensor

from pypto_moe.interfaces import checks, memory


def check(w13: Tensor, w13_scale: Tensor, w2: Tensor, w2_scale: Tensor, hidden: int, device: torch.device) -> None:
    intermediate, _ = checks.tensor("w2", w2, checks.INT8, ("I", hidden), device)
    checks.size("w2", "rows", intermediate, checks.MAX_WIDTH)
    checks.tensor("w13", w13, checks.INT8, (hidden, 2 * intermediate), device)
    checks.tensor("w13_scale", w13_scale, checks.FLOAT, (2 * intermediate,), device)
    checks.tensor("w2_scale", w2_scale, checks.FLOAT, (hidden,), device)


def tensors(w13: Tensor, w13_scale: Tensor, w2: Tensor, w2_scale: Tensor) -> dict[str, Tensor | None]:
    return {
        "w13": memory.weight("w13", w13),
        "w13_scale": memory.row("w13_scale", w13_scale),
        "w2": memory.weight("w2", w2),
        "w2_scale": memory.row("w2_scale", w2_scale),
    }
