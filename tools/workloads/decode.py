"""Workloads of the four decode ops."""

from typing import Any

import torch

from pypto_moe import reference
from pypto_moe.kernels.chips import Chip
from pypto_moe.tools.workloads import accuracy
from pypto_moe.tools.workloads.accuracy import Accuracy
from pypto_moe.tools.workloads.base import (
    Arguments,
    Draw,
    Workload,
    tensor_bytes,
)


class Gate(Workload):
    op = "gate"

    def draw(self, draw: Draw) -> Arguments:
        hidden = self.model.hidden
        return {
            "hidden_states": draw.normal(self.tokens, hidden, dtype=self.dtype),
            "gate_weight": draw.normal(self.model.experts, hidden, spread=hidden**-0.5, dtype=self.gate_dtype),
        }

    def compare(self, arguments: Arguments, actual: Any, expected: Any) -> Accuracy:
        return {"logits": accuracy.fp32_error(actual, expected)}

    def compulsory_bytes(self, arguments: Arguments) -> int:
        return tensor_bytes(arguments) + self.tokens * self.model.experts * 4

    def arithmetic_us(self, arguments: Arguments, chip: Chip) -> float:
        return 2 * self.tokens * self.model.hidden * self.model.experts / chip.ops_per_us_16bit


class SelectExperts(Workload):
    op = "select_experts"

    def draw(self, draw: Draw) -> Arguments:
        logits = draw.normal(self.tokens, self.model.experts)
        return {"router_logits": logits, "e_score_correction_bias": _bias(self, draw), **self.model.routing}

    def compare(self, arguments: Arguments, actual: Any, expected: Any) -> Accuracy:
        return accuracy.routing(
            arguments["router_logits"], arguments["e_score_correction_bias"], arguments, actual, expected
        )

    def compulsory_bytes(self, arguments: Arguments) -> int:
        return tensor_bytes(arguments) + self.tokens * self.model.top_k * 8

    def arithmetic_us(self, arguments: Arguments, chip: Chip) -> float:
        return 0


class SharedExpert(Workload):
    op = "ffn_shared_expert_quant"
    nz_weights = ("w13", "w2")

    @property
    def intermediate(self) -> int:
        """A model without a shared expert gets one as wide as its routed experts."""
        return self.model.intermediate * max(self.model.shared_experts, 1) // self.tp

    def draw(self, draw: Draw) -> Arguments:
        hidden = self.model.hidden
        x = draw.normal(self.tokens, hidden, dtype=self.dtype)
        w13, w13_scale = draw.int8_weight(hidden, 2 * self.intermediate, dtype=self.dtype)
        w2, w2_scale = draw.int8_weight(self.intermediate, hidden, dtype=self.dtype)
        return {"hidden_states": x, "w13": w13, "w13_scale": w13_scale, "w2": w2, "w2_scale": w2_scale}

    def compare(self, arguments: Arguments, actual: Any, expected: Any) -> Accuracy:
        return {"ffn": accuracy.ffn_error(actual, expected)}

    def compulsory_bytes(self, arguments: Arguments) -> int:
        return tensor_bytes(arguments) + arguments["hidden_states"].nbytes

    def arithmetic_us(self, arguments: Arguments, chip: Chip) -> float:
        return 6 * self.tokens * self.model.hidden * self.intermediate / chip.ops_per_us_8bit


class MoeFusion(SharedExpert):
    op = "moe_fusion"

    def draw(self, draw: Draw) -> Arguments:
        gate_weight = Gate(**vars(self)).draw(draw)["gate_weight"]
        return {
            "gate_weight": gate_weight,
            "e_score_bias": _bias(self, draw),
            **super().draw(draw),
            **self.model.routing,
        }

    def compare(self, arguments: Arguments, actual: Any, expected: Any) -> Accuracy:
        logits = reference.gate(arguments["hidden_states"], arguments["gate_weight"])
        routing = accuracy.routing(logits, arguments["e_score_bias"], arguments, actual[:2], expected[:2])
        return routing | super().compare(arguments, actual[2], expected[2])

    def compulsory_bytes(self, arguments: Arguments) -> int:
        return super().compulsory_bytes(arguments) + self.tokens * self.model.top_k * 8

    def arithmetic_us(self, arguments: Arguments, chip: Chip) -> float:
        return super().arithmetic_us(arguments, chip) + Gate(**vars(self)).arithmetic_us(arguments, chip)

    def unfused(self) -> list[Workload]:
        return [Gate(**vars(self)), SelectExperts(**vars(self)), SharedExpert(**vars(self))]


def _bias(workload: Workload, draw: Draw) -> torch.Tensor | None:
    return draw.normal(workload.model.experts, spread=0.1, dtype=torch.bfloat16) if workload.model.has_bias else None
