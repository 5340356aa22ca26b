"""The launches of one `MoELayer` call on one rank, for `bench`."""

from dataclasses import dataclass
from typing import Any

import torch

import pypto_moe
from pypto_moe.kernels.chips import Chip
from pypto_moe.tools.workloads.base import Arguments, Draw
from pypto_moe.tools.workloads.decode import MoeFusion
from pypto_moe.tools.workloads.routed import FusedExperts


@dataclass(frozen=True)
class MoeLayer(FusedExperts):
    """The arguments of `fused_experts`, with those of `moe_fusion` under "fusion".

    The experts get the routing that `--routing` draws, since the cost model sees no ids that a kernel computes.
    """

    op = "moe_layer"
    quants = ("w8a8", "none")

    @property
    def fusion(self) -> MoeFusion:
        return MoeFusion(self.model, self.tokens, self.tp, self.dtype, self.gate_dtype, self.quant)

    @property
    def stages(self) -> tuple[int, ...]:
        return *self.fusion.stages, *super().stages

    @property
    def note(self) -> str:
        return "The figures leave out the addition of a shared expert's result, and the exchange between ranks."

    def draw(self, draw: Draw) -> Arguments:
        return super().draw(draw) | {"fusion": self.fusion.draw(draw)}

    def to_device(self, arguments: Arguments, device: torch.device | str, nz: bool = True) -> Arguments:
        fusion = self.fusion.to_device(arguments["fusion"], device, nz)
        return super().to_device(arguments, device, nz) | {"fusion": fusion}

    def call(self, arguments: Arguments) -> Any:
        routed = {name: value for name, value in arguments.items() if name != "fusion"}
        return *self.fusion.call(arguments["fusion"]), pypto_moe.fused_experts(**routed)

    def compulsory_bytes(self, arguments: Arguments) -> int:
        return self.fusion.compulsory_bytes(arguments["fusion"]) + super().compulsory_bytes(arguments)

    def arithmetic_us(self, arguments: Arguments, chip: Chip) -> float:
        return self.fusion.arithmetic_us(arguments["fusion"], chip) + super().arithmetic_us(arguments, chip)
