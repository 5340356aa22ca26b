"""What `MoELayer` needs from wherever a MoE block's weights are kept."""

import abc
from typing import NamedTuple

from torch import Tensor

from pypto_moe.interfaces.model.config import MoEConfig

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
ALL = slice(None)


class Projection(NamedTuple):
    weight: Tensor  # [in, out]: any float type but fp8, or int8
    scale: Tensor | None = None  # fp32 [out], for an int8 weight

    def as_float(self) -> Tensor:
        return self.weight if self.scale is None else self.weight * self.scale


class Gates(NamedTuple):
    """The small tensors that choose and weight the experts."""

    weight: Tensor  # [E, H]
    bias: Tensor | None = None  # [E], if `config.has_bias`
    tid2eid: Tensor | None = None  # integers [vocabulary, K], if `config.hash_vocabulary`
    shared_weight: Tensor | None = None  # [1, H], if `config.gated_shared`


class Source(abc.ABC):
    """An `expert` of None is the shared one."""

    config: MoEConfig
    where: str  # for messages

    @abc.abstractmethod
    def gates(self) -> Gates: ...

    @abc.abstractmethod
    def projection(self, expert: int | None, name: str, part: slice = ALL) -> Projection:
        """One of an expert's `PROJECTIONS`, cut to `part` of the intermediate axis."""

    def keeps_16_bits(self, shared: bool) -> bool:
        """Whether the shared expert, or else the routed ones, were left out of a quantisation of the model."""
        return False

    def width(self, expert: int | None) -> int:
        return self.config.shared_width if expert is None else self.config.intermediate
