"""Workloads of the routed-expert ops."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch

from pypto_moe import pack_int4, reference, repack_int4
from pypto_moe.interfaces.ops import checks
from pypto_moe.kernels import releases, specs
from pypto_moe.kernels.chips import Chip
from pypto_moe.kernels.releases import Release
from pypto_moe.kernels.specs import Number
from pypto_moe.kernels.tiling.problem import EAGER_EXPERT_BUCKETS, EXPERT_BUCKETS, FIXED_BUCKETS, Problem
from pypto_moe.tools.common.names import ROUTINGS, SCHEMES
from pypto_moe.tools.workloads import accuracy, stock_limits
from pypto_moe.tools.workloads.accuracy import Accuracy
from pypto_moe.tools.workloads.base import Arguments, Draw, Workload, tensor_bytes, weights_of

FP8 = torch.float8_e4m3fn
TUNED_DRAWS = 3
MOST_INTERPRETED_WEIGHTS = 1 << 22  # of one projection, over all local experts


def _fp8_as_interpreted(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The 950's quantisation in the interpreter of PyPTO 0.2.0, whose cast to e4m3 first rounds to a whole number."""
    scale = x.abs().amax(dim=-1, keepdim=True).clamp(min=1e-30) / 224
    return (x / scale).round().to(FP8), scale


@dataclass(frozen=True)
class Routed(Workload):
    """What the first of `ep` expert-parallel ranks computes."""

    rows_draw_alone: ClassVar[bool] = False  # so a token can have an expert twice

    ep: int = 1
    routing: str = "even"
    seed: int = 0  # of the routing

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.one_of("--routing", self.routing, ROUTINGS)
        if self.ep < 1 or self.model.experts % self.ep:
            raise ValueError(f"--ep must divide the {self.model.experts} experts, got {self.ep}")

    @property
    def local_experts(self) -> int:
        return self.model.experts // self.ep

    @property
    def parallelism(self) -> str:
        drawn = "" if (self.routing, self.seed) == ("even", 0) else f" --routing {self.routing} --seed {self.seed}"
        return f"--tp {self.tp} --ep {self.ep} --quant {self.quant}{drawn}"

    def expert_ids(self, draw: Draw) -> torch.Tensor:
        """[T, K], and the same whether or not weights have values."""
        generator = torch.Generator().manual_seed(draw.generator.initial_seed() + self.seed)
        experts, top_k = self.model.experts, self.model.top_k
        if self.routing == "even" or (self.routing == "random" and not self.rows_draw_alone):
            return torch.rand(self.tokens, experts, generator=generator).topk(top_k).indices.int()
        odds = (torch.randperm(experts, generator=generator) + 1) ** (-0.5 if self.routing == "skewed" else 0.0)
        return odds.expand(self.tokens, -1).multinomial(top_k, self.rows_draw_alone, generator=generator).int()

    def used_experts(self) -> int:
        return int((self.expert_ids(Draw(0, values=False)).unique() < self.local_experts).sum())

    def weight_bytes(self, arguments: Arguments) -> int:
        stacked = {name: w for name, w in weights_of(arguments).items() if not name.startswith(("shared_", "gate_"))}
        idle = self.local_experts - self.used_experts()
        return self.held_bytes(arguments) - tensor_bytes(stacked) // self.local_experts * idle

    def draws(self) -> list[Workload]:
        return [replace(self, seed=self.seed + number) for number in range(TUNED_DRAWS)]

    def for_interpreting(self) -> Workload:
        """For each loop trip, the interpreter copies the weights of all experts. So large layers keep only two."""
        if self.local_experts * self.model.hidden * self.model.intermediate // self.tp <= MOST_INTERPRETED_WEIGHTS:
            return self
        ranks = min(self.ep, 2 if self.tokens <= 256 else 8)
        routing = replace(self.model.routing, top_k=min(self.model.top_k, 2), groups=1, kept_groups=1)
        model = replace(self.model, experts=2 * ranks, routing=routing)
        return replace(self, model=model, ep=ranks)


@dataclass(frozen=True)
class FusedExperts(Routed):
    op = "fused_experts"
    quants = tuple(SCHEMES)
    token_ranges = tuple(sorted({*FIXED_BUCKETS, *EXPERT_BUCKETS}))
    eager_ranges = EAGER_EXPERT_BUCKETS

    @property
    def nz_weights(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("w13", "w2") if SCHEMES[self.quant].format in (specs.W8A8, specs.UNQUANTIZED) else ()

    @property
    def stages(self) -> tuple[int, ...]:
        last = 5 if self.quant == "none" else 6  # the network, and the combine
        return (last,) if self.tokens <= EXPERT_BUCKETS[0] else (2, last)

    @property
    def note(self) -> str | None:
        text = f"No local expert gets a token at --tokens {self.tokens}, so that row times no expert's matmul."
        return None if self.used_experts() else text

    def _layer(self, name: str, draw: Draw, inputs: int, outputs: int) -> Arguments:
        format, smooth = SCHEMES[self.quant]
        shape = self.local_experts, inputs, outputs
        if format.weight is Number.FLOAT16:
            return {name: draw.float_weight(*shape, dtype=self.dtype, transposed=self.transposed)}
        weight, scale = draw.int8_weight(*shape, dtype=self.dtype)
        if format.weight is not Number.INT8:
            weight = weight.to(FP8) if draw.values else weight.view(FP8)
        layer = {name: weight, f"{name}_scale": scale}
        return layer | ({f"{name}_smooth_scale": draw.scale(self.local_experts, inputs, around=1)} if smooth else {})

    def draw(self, draw: Draw) -> Arguments:
        hidden, intermediate = self.model.hidden, self.model.intermediate // self.tp
        ids = torch.arange(self.model.experts, dtype=torch.int32)
        return {
            "hidden_states": draw.normal(self.tokens, hidden, dtype=self.dtype),
            **self._layer("w13", draw, hidden, self.model.activation.up_width(intermediate)),
            **self._layer("w2", draw, intermediate, hidden),
            "topk_weights": draw.scale(self.tokens, self.model.top_k, around=1 / self.model.top_k),
            "topk_ids": self.expert_ids(draw),
            "expert_map": ids.masked_fill(ids >= self.local_experts, -1) if self.ep > 1 else None,
            **self.model.activation.keywords(),
            "quantize_activations": SCHEMES[self.quant].format.activation is not Number.FLOAT16,
        }

    def compare(self, arguments: Arguments, actual: Any, expected: Any) -> Accuracy:
        return {"experts": accuracy.ffn_error(actual, expected, is_fp8=SCHEMES[self.quant].format is specs.FP8)}

    def check_interpreted(self, arguments: Arguments, actual: Any, chip: Chip) -> Accuracy:
        rounds_twice = chip.has_fp8 and releases.installed() is Release.WHEEL
        expected = reference.fused_experts_with(_fp8_as_interpreted) if rounds_twice else reference.fused_experts
        return self.compare(arguments, actual, expected(**arguments))

    def _local_ids(self, arguments: Arguments) -> torch.Tensor:
        return arguments["topk_ids"][arguments["topk_ids"] < self.local_experts]

    def compulsory_bytes(self, arguments: Arguments) -> int:
        """Only the experts that get tokens count."""
        stacked = tensor_bytes({name: value for name, value in arguments.items() if name.startswith(("w13", "w2"))})
        idle = self.local_experts - len(self._local_ids(arguments).unique())
        return tensor_bytes(arguments) + arguments["hidden_states"].nbytes - stacked // self.local_experts * idle

    def arithmetic_us(self, arguments: Arguments, chip: Chip) -> float:
        per_row = 2 * (arguments["w13"][0].numel() + arguments["w2"][0].numel())
        format = SCHEMES[self.quant].format
        is_8_bit = format.cube_bytes == 1 and (format is not specs.FP8 or chip.has_fp8)
        return len(self._local_ids(arguments)) * per_row / (chip.ops_per_us_8bit if is_8_bit else chip.ops_per_us_16bit)


@dataclass(frozen=True)
class GroupedMatmul(Routed):
    """The down projection of the routed experts."""

    op = "grouped_matmul_finalize_routing"
    quants = ("w8a8", "w4a8", "w4a8-npu")  # int4 as `repack_int4` and as torch_npu lay it out
    rows_draw_alone = True
    stages = (2, 3)
    token_ranges = eager_ranges = (72,)

    k_groups: int = 1

    @property
    def nz_weights(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("w",) if self.quant == "w8a8" else ()

    @property
    def why_no_rival(self) -> str | None:
        sizes = self.local_experts, self.model.intermediate // self.tp, self.model.hidden, self.tokens
        return stock_limits.why_no_grouped_matmul(*sizes, is_int4=self.quant != "w8a8")

    @property
    def why_no_golden(self) -> str | None:
        return self.why_no_rival or (None if self.quant == "w8a8" else "we know no tolerance for torch_npu's A8W4")

    @property
    def note(self) -> str | None:
        text = "The weights come from repack_int4, which runs once and is not counted. See also --quant w4a8-npu."
        return text if self.quant == "w4a8" else None

    def for_stock(self) -> Workload:
        return replace(self, quant="w4a8-npu") if self.quant == "w4a8" else self

    def draw(self, draw: Draw) -> Arguments:
        experts, depth, width = self.local_experts, self.model.intermediate // self.tp, self.model.hidden
        ids, order = self.expert_ids(draw).flatten().sort(stable=True)
        w, scale = draw.int8_weight(experts, depth, width, dtype=torch.float32)
        weights = {"w": w, "scale": scale}
        if self.quant != "w8a8":
            scales = draw.scale(experts, self.k_groups, width, around=depth**-0.5 / 4)
            packed = pack_int4(w >> 4, scales)
            packed = repack_int4(*packed) if self.quant == "w4a8" else packed
            weights = dict(zip(("w", "scale", "bias"), packed, strict=True))
            weights["offset"] = scales / 2
        return {
            "x": draw.int8(len(ids), depth),
            **weights,
            "group_list": ids.bincount(minlength=experts)[:experts],
            "pertoken_scale": draw.scale(len(ids), around=1 / 74),
            "logit": draw.scale(len(ids), around=1 / self.model.top_k),
            "row_index": order // self.model.top_k,
            "shared_input": draw.normal(self.tokens, width, dtype=torch.bfloat16),
            "output_bs": self.tokens,
        }

    def compare(self, arguments: Arguments, actual: Any, expected: Any) -> Accuracy:
        return {"out": accuracy.fp32_error(actual, expected)}

    def compulsory_bytes(self, arguments: Arguments) -> int:
        idle = int((arguments["group_list"] == 0).sum())
        return tensor_bytes(arguments) + self.tokens * self.model.hidden * 4 - idle * arguments["w"][0].nbytes

    def arithmetic_us(self, arguments: Arguments, chip: Chip) -> float:
        return (
            2 * int(arguments["group_list"].sum()) * arguments["x"].shape[1] * self.model.hidden / chip.ops_per_us_8bit
        )

    def for_verifying(self) -> Workload:
        return self

    def for_tuning(self, problem: Problem) -> Workload:
        return self
