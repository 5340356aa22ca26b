"""One MoE block's tensors under their Hugging Face names, wherever they are kept."""

import abc
from collections.abc import Collection

import torch
from torch import Tensor

from pypto_moe.interfaces import checks
from pypto_moe.interfaces.layer.families import Names
from pypto_moe.interfaces.layer.source import ALL, PROJECTIONS, Gates, Projection, Source
from pypto_moe.interfaces.model_config import MoEConfig

ZERO_POINTS = ("weight_offset", "weight_zero_point")


class NamedTensors(Source):
    """Reads parts of tensors, and refuses any tensor that would go unused."""

    def __init__(self, config: MoEConfig, naming: Names, names: Collection[str], where: str) -> None:
        self.config, self.naming, self.names, self.where = config, naming, names, where
        self.is_stacked = self.naming.stacks[0] in names
        experts: list[int | None] = [] if self.is_stacked else [*range(config.experts)]
        experts += [None] if config.shared_experts else []
        self.modules = [self._module(expert, projection) for expert in experts for projection in PROJECTIONS]

    @abc.abstractmethod
    def shape(self, name: str) -> list[int]: ...

    @abc.abstractmethod
    def read(self, name: str, index: tuple[slice, ...]) -> Tensor: ...

    def _module(self, expert: int | None, projection: str) -> str:
        """An `expert` of None is the shared one."""
        owner = self.naming.shared if expert is None else f"{self.naming.experts}.{expert}"
        return f"{owner}.{self.naming.projections[PROJECTIONS.index(projection)]}"

    def check_names(self) -> None:
        needed = [self.naming.router, *(f"{module}.weight" for module in self.modules)]
        needed += [
            *([self.naming.bias] if self.config.has_bias else []),
            *(self.naming.stacks if self.is_stacked else ()),
        ]
        optional = [f"{module}.{part}" for module in self.modules for part in ("weight_scale", *ZERO_POINTS)]
        if unused := sorted(set(self.names) - {*needed, *optional}):
            gated = any("shared_expert_gate" in name for name in unused)
            what = "a gated shared expert (shared_expert_gate)" if gated else _some(unused)
            raise ValueError(f"{self.where} has {what}, which pypto-moe does not compute for this config")
        if missing := [name for name in needed if name not in self.names]:
            raise ValueError(f"{self.where} lacks {_some(missing)}")

    def _checked(
        self, name: str, shape: list[int], index: tuple[slice, ...], dtypes: tuple[torch.dtype, ...] = checks.FLOAT
    ) -> Tensor:
        if self.shape(name) != shape:
            raise ValueError(f"{name} of {self.where} must have shape {shape} by its config, got {self.shape(name)}")
        tensor = self.read(name, index)
        if tensor.dtype not in dtypes:
            wanted = " or ".join(map(str, dtypes))
            raise ValueError(f"{name} of {self.where} must have dtype {wanted}, got {tensor.dtype}")
        if tensor.is_floating_point() and not tensor.isfinite().all():
            raise ValueError(f"{name} of {self.where} must be finite, got NaN or Inf")
        return tensor

    def gates(self) -> Gates:
        experts = self.config.experts
        weight = self._checked(self.naming.router, [experts, self.config.hidden], (ALL,))
        return Gates(weight, self._checked(self.naming.bias, [experts], (ALL,)) if self.config.has_bias else None)

    def projection(self, expert: int | None, name: str, part: slice = ALL) -> Projection:
        """One of an expert's `PROJECTIONS`, cut to `part` of the intermediate axis."""
        if self.is_stacked and expert is not None:
            return Projection(self._from_stack(expert, name, part))
        module, hidden, width = self._module(expert, name), self.config.hidden, self.width(expert)
        shape, index = ([hidden, width], (ALL, part)) if name == "down_proj" else ([width, hidden], (part, ALL))
        weight = self._checked(f"{module}.weight", shape, index, (*checks.FLOAT, torch.int8))
        if (f"{module}.weight_scale" in self.names) != (weight.dtype == torch.int8):
            raise ValueError(f"{module} of {self.where} must have a weight_scale if, and only if, its weight is int8")
        for zero_point in (f"{module}.{suffix}" for suffix in ZERO_POINTS):
            if zero_point in self.names and self.read(zero_point, (ALL,)).any():
                raise ValueError(f"{zero_point} of {self.where} is not zero: asymmetric quantisation is not supported")
        return Projection(weight.T, self._scale(module, shape[0])[index[0]] if weight.dtype == torch.int8 else None)

    def _scale(self, module: str, outputs: int) -> Tensor:
        name = f"{module}.weight_scale"
        shape = self.shape(name) if self.shape(name) in ([], [1], [1, 1], [outputs]) else [outputs, 1]
        return self._checked(name, shape, (ALL,) * len(shape)).float().flatten().expand(outputs)

    def _from_stack(self, expert: int, name: str, part: slice) -> Tensor:
        """Stacks are [E, out, in], or [E, in, out] in some multimodal checkpoints."""
        experts, hidden, width = self.config.experts, self.config.hidden, self.config.intermediate
        shapes = [[experts, 2 * width, hidden], [experts, hidden, width]]
        flipped = [self.shape(stack) for stack in self.naming.stacks] == [[e, b, a] for e, a, b in shapes]
        first, last, _ = part.indices(width)
        offset, is_down = width if name == "up_proj" else 0, name == "down_proj"
        own, (_, outputs, inputs) = slice(offset + first, offset + last), shapes[is_down]
        one, (rows, columns) = slice(expert, expert + 1), (ALL, own) if is_down else (own, ALL)
        if flipped:
            return self._checked(self.naming.stacks[is_down], [experts, inputs, outputs], (one, columns, rows))[0]
        return self._checked(self.naming.stacks[is_down], [experts, outputs, inputs], (one, rows, columns))[0].T


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
