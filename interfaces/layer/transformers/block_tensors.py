"""Gives each tensor of a transformers MoE block its part, by its place and shape."""

import re

import torch
from torch import Tensor

from pypto_moe.interfaces.layer.messages import some
from pypto_moe.interfaces.layer.source import PROJECTIONS, Gates

STACKS = ("experts.gate_up_proj", "experts.down_proj")
PROJECTION = r"\.(gate|up|gate_up|down)_proj\.weight"


class BlockTensors:
    """Refuses a block with a tensor that has no part. The tensors are the block's own, not copies."""

    def __init__(self, block: torch.nn.Module) -> None:
        self.where = type(block).__name__
        self.all: dict[str, Tensor] = block.state_dict()
        self._unclaimed = dict(self.all)
        self.is_stacked = all(name in self.all for name in STACKS)
        # Stacks are [E, 2I, H] and [E, H, I], or else [E, H, 2I] and [E, I, H].
        self.is_transposed = self.is_stacked and self.all[STACKS[0]].shape[1] == self.all[STACKS[1]].shape[2]
        self.in_experts = self._claim("|".join(STACKS) if self.is_stacked else rf"experts\.\d+{PROJECTION}")
        if not self.is_stacked and "experts.0.gate_proj.weight" not in self.all:
            held = [name for name in self.all if name.startswith("experts.")]
            raise self.refusal(f"experts that are not a gate, an up and a down projection ({some(held)})")
        self.experts = len(self.all[STACKS[1]]) if self.is_stacked else len(self.in_experts) // len(PROJECTIONS)
        self.hidden, self.intermediate = self.matrix(0, "down_proj").shape

        in_shared = self._claim(rf"shared\w*{PROJECTION}")
        has_shared = any(self.all[name].numel() for name in in_shared)  # n_shared_experts=0 leaves empty weights
        self.shared = in_shared[0].partition(".")[0] if has_shared else None
        self.in_experts += in_shared
        self.in_int8 = [name for name in self.in_experts if f"{name}_scale" in self.all]
        for name in self.in_int8:
            self._claim_scale(name)
        self.gate_names = (  # in the order of `Gates`
            self._claim_one(r".*weight", [self.experts, self.hidden]),
            self._claim_one(r".*_bias", [self.experts], [1, self.experts]),
            self._claim_one(r".*tid2eid"),
            self._claim_one(r"shared.*weight", [1, self.hidden]) if self.shared else None,
        )
        if self.gate_names[0] is None:
            raise self.refusal(f"a router that is not one linear map from {self.hidden} to its {self.experts} experts")
        if self._unclaimed:
            raise self.refusal(some(list(self._unclaimed)))
        self.router = self.gate_names[0].partition(".")[0]

    def refusal(self, what: str) -> ValueError:
        return ValueError(f"{self.where} has {what}, which pypto-moe does not compute")

    def _claim(self, pattern: str) -> list[str]:
        names = [name for name in self._unclaimed if re.fullmatch(pattern, name)]
        for name in names:
            del self._unclaimed[name]
        return names

    def _claim_one(self, pattern: str, *shapes: list[int]) -> str | None:
        for name, tensor in self._unclaimed.items():
            if re.fullmatch(pattern, name) and (not shapes or list(tensor.shape) in shapes):
                del self._unclaimed[name]
                return name
        return None

    def _claim_scale(self, name: str) -> None:
        del self._unclaimed[f"{name}_scale"]
        zero_points = [self._unclaimed.pop(f"{name}_{part}", None) for part in ("offset", "zero_point")]
        if self.all[name].dtype != torch.int8 or self.all[f"{name}_scale"].numel() not in (1, len(self.all[name])):
            raise self.refusal(f"{name} quantised otherwise than to int8 with a scale for each output")
        if any(point is not None and point.any() for point in zero_points):
            raise self.refusal(f"{name} quantised asymmetrically")

    def gates(self) -> Gates:
        weight, bias, table, shared = (None if name is None else self.all[name] for name in self.gate_names)
        assert weight is not None
        return Gates(weight, None if bias is None else bias.flatten(), table, shared)

    def matrix(self, expert: int | None, name: str) -> Tensor:
        """One of `PROJECTIONS`, as a view [out, in]. An `expert` of None is the shared one."""
        if self.is_stacked and expert is not None:
            matrix = self.all[STACKS[name == "down_proj"]][expert]
            matrix = matrix.T if self.is_transposed else matrix
        else:
            owner = self.shared if expert is None else f"experts.{expert}"
            if f"{owner}.{name}.weight" in self.all:
                return self.all[f"{owner}.{name}.weight"]
            if name == "down_proj" or f"{owner}.gate_up_proj.weight" not in self.all:
                raise self.refusal(f"an expert with no {name} ({owner})")
            matrix = self.all[f"{owner}.gate_up_proj.weight"]
        return matrix if name == "down_proj" else matrix.chunk(2)[PROJECTIONS.index(name)]

    def scale(self, expert: int | None, name: str) -> Tensor | None:
        """fp32 [out], if that matrix is int8."""
        weight = f"{self.shared if expert is None else f'experts.{expert}'}.{name}.weight"
        if f"{weight}_scale" not in self.all:
            return None
        return self.all[f"{weight}_scale"].float().flatten().expand(len(self.all[weight]))

    def narrowed_shape(self, name: str, width: int) -> list[int]:
        """The shape that one of `in_experts` would have with an intermediate size of `width`."""
        *stack, outputs, inputs = self.all[name].shape
        is_last = ("down_proj" in name) != (bool(stack) and self.is_transposed)
        width *= 2 if "gate_up_proj" in name else 1
        return [*stack, outputs, width] if is_last else [*stack, width, inputs]
