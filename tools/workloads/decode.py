"""Workloads of the four decode ops."""

from dataclasses import dataclass, fields, replace
from typing import Any

import torch

from pypto_moe import dequantize, reference
from pypto_moe.interfaces.ops import checks
from pypto_moe.kernels.chips import Chip
from pypto_moe.tools.workloads import accuracy, stock
from pypto_moe.tools.workloads.accuracy import Accuracy
from pypto_moe.tools.workloads.base import Arguments, Draw, Workload, tensor_bytes

VOCABULARY = 129280  # DeepSeek-V4's


class Gate(Workload):
    op = "gate"

    @property
    def stages(self) -> tuple[int, ...]:
        return (1 if self.dtype == self.gate_dtype else 2,)  # unlike types need a cast first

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


def _router_inputs(workload: Workload, draw: Draw, bias_name: str) -> Arguments:
    model = workload.model
    bias = draw.normal(model.experts, spread=0.1, dtype=torch.bfloat16) if model.has_bias else None
    arguments = {bias_name: bias, **model.routing.keywords()}
    if model.hash_vocabulary:
        firsts = torch.randint(model.experts, (model.hash_vocabulary, 1), generator=draw.generator)
        tokens = torch.randint(model.hash_vocabulary, (workload.tokens,), generator=draw.generator)
        table = (firsts + torch.arange(model.top_k)) % model.experts
        arguments |= {"tid2eid": table.to(workload.index_dtype), "input_ids": tokens.to(workload.index_dtype)}
    return arguments


def hashed_forms(workload: Workload) -> list[Workload]:
    hashed = replace(workload, model=replace(workload.model, hash_vocabulary=VOCABULARY))
    return [replace(hashed, index_dtype=dtype) for dtype in checks.INDEX]


class SelectExperts(Workload):
    op = "select_experts"
    stages = (1,)

    def draw(self, draw: Draw) -> Arguments:
        logits = draw.normal(self.tokens, self.model.experts)
        return {"router_logits": logits, **_router_inputs(self, draw, "e_score_correction_bias")}

    def compare(self, arguments: Arguments, actual: Any, expected: Any) -> Accuracy:
        return accuracy.routing(
            arguments["router_logits"], arguments["e_score_correction_bias"], arguments, actual, expected
        )

    def compulsory_bytes(self, arguments: Arguments) -> int:
        return tensor_bytes(arguments | {"tid2eid": None}) + self.tokens * self.model.top_k * 8

    def arithmetic_us(self, arguments: Arguments, chip: Chip) -> float:
        return 0

    @property
    def why_no_golden(self) -> str | None:
        table = {"tid2eid": self.model.hash_vocabulary or None}
        return stock.why_no_top_k(self.model.experts, self.model.routing.keywords() | table)

    def forms(self) -> list[Workload]:
        return [self, *hashed_forms(self)]


class SharedExpert(Workload):
    op = "ffn_shared_expert_quant"
    nz_weights = ("w13", "w2")
    quants = ("w8a8", "none", "mxfp8", "widened")

    @property
    def intermediate(self) -> int:
        """A model without a shared expert gets one as wide as its routed experts."""
        return (self.model.shared_width or self.model.intermediate) // self.tp

    @property
    def stages(self) -> tuple[int, ...]:
        return ({"none": 3, "widened": 3, "mxfp8": 4}.get(self.quant, 5),)

    def _layer(self, name: str, draw: Draw, *shape: int) -> Arguments:
        if not self.intermediate:
            weight, scale = None, None
        elif self.quant == "none":
            weight, scale = draw.float_weight(*shape, dtype=self.dtype, transposed=self.transposed), None
        elif self.quant == "mxfp8":
            weight, scale = draw.mx_weight(shape[0], shape[1], self.transposed)
        else:
            weight, scale = draw.int8_weight(*shape, dtype=self.dtype)
            if self.quant == "widened":
                weight, scale = dequantize(weight, scale, self.dtype) if draw.values else weight.to(self.dtype), None
        return {name: weight, f"{name}_scale": scale}

    def draw(self, draw: Draw) -> Arguments:
        hidden = self.model.hidden
        arguments = {
            "hidden_states": draw.normal(self.tokens, hidden, dtype=self.dtype),
            **self._layer("w13", draw, hidden, self.model.shared_activation.up_width(self.intermediate)),
            **self._layer("w2", draw, self.intermediate, hidden),
            **self.model.shared_activation.keywords(),
        }
        if self.model.gated_shared:
            arguments["shared_gate_weight"] = draw.normal(1, hidden, spread=hidden**-0.5, dtype=self.dtype)
        return arguments

    def compare(self, arguments: Arguments, actual: Any, expected: Any) -> Accuracy:
        return {"ffn": accuracy.ffn_error(actual, expected, is_fp8=self.quant == "mxfp8")} if self.intermediate else {}

    def compulsory_bytes(self, arguments: Arguments) -> int:
        result_bytes = arguments["hidden_states"].nbytes if self.intermediate else 0
        return tensor_bytes(arguments | {"tid2eid": None}) + result_bytes

    def arithmetic_us(self, arguments: Arguments, chip: Chip) -> float:
        rate = chip.ops_per_us_16bit if self.quant in ("none", "widened") else chip.ops_per_us_8bit
        return 6 * self.tokens * self.model.hidden * self.intermediate / rate


@dataclass(frozen=True)
class MoeFusion(SharedExpert):
    op = "moe_fusion"

    gives_logits: bool = False

    @property
    def intermediate(self) -> int:
        return self.model.shared_width // self.tp

    @property
    def stages(self) -> tuple[int, ...]:
        return super().stages if self.intermediate else (self._as(Gate).stages[0] + 1,)

    @property
    def why_no_golden_top_k(self) -> str | None:
        return self._as(SelectExperts).why_no_golden

    def _as(self, kind: type[Workload]) -> Workload:
        return kind(**{field.name: getattr(self, field.name) for field in fields(kind)})

    def draw(self, draw: Draw) -> Arguments:
        gate_weight = self._as(Gate).draw(draw)["gate_weight"]
        return {"gate_weight": gate_weight, **_router_inputs(self, draw, "e_score_bias"), **super().draw(draw)}

    def call(self, arguments: Arguments) -> Any:
        if not self.gives_logits:
            return super().call(arguments)
        logits = arguments["gate_weight"].new_empty(self.tokens, self.model.experts, dtype=torch.float32)
        return *super().call(arguments | {"router_logits_out": logits}), logits

    def compare(self, arguments: Arguments, actual: Any, expected: Any) -> Accuracy:
        logits = reference.gate(arguments["hidden_states"], arguments["gate_weight"])
        errors = accuracy.routing(logits, arguments["e_score_bias"], arguments, actual[:2], expected[:2])
        if self.gives_logits:
            errors["logits"] = accuracy.fp32_error(actual[3], logits)
        return errors | super().compare(arguments, actual[2], expected[2])

    def compulsory_bytes(self, arguments: Arguments) -> int:
        written = self.model.top_k * 8 + self.gives_logits * self.model.experts * 4
        return super().compulsory_bytes(arguments) + self.tokens * written

    def arithmetic_us(self, arguments: Arguments, chip: Chip) -> float:
        return super().arithmetic_us(arguments, chip) + self._as(Gate).arithmetic_us(arguments, chip)

    def forms(self) -> list[Workload]:
        return [*super().forms(), replace(self, gives_logits=True), *hashed_forms(self)]

    def unfused(self) -> list[Workload]:
        return [self._as(kind) for kind in (Gate, SelectExperts, SharedExpert)[: 3 if self.intermediate else 2]]


class LogitsAndShared(MoeFusion):
    """The form of that kernel with no top-k."""

    op = "logits_and_shared"
    why_no_golden_top_k = None

    def draw(self, draw: Draw) -> Arguments:
        return self._as(Gate).draw(draw) | SharedExpert.draw(self, draw)

    def compare(self, arguments: Arguments, actual: Any, expected: Any) -> Accuracy:
        errors = SharedExpert.compare(self, arguments, actual[1], expected[1])
        return errors | {"logits": accuracy.fp32_error(actual[0], expected[0])}

    def compulsory_bytes(self, arguments: Arguments) -> int:
        return SharedExpert.compulsory_bytes(self, arguments) + self.tokens * self.model.experts * 4

    def forms(self) -> list[Workload]:
        return SharedExpert.forms(self)

    def unfused(self) -> list[Workload]:
        return [part for part in super().unfused() if not isinstance(part, SelectExperts)]
