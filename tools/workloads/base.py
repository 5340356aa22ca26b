"""A workload is one op at one size, with seeded inputs. Every command and most tests are built on them."""

import abc
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch

import pypto_moe
from pypto_moe.interfaces.model.config import MoEConfig
from pypto_moe.interfaces.ops import checks
from pypto_moe.interfaces.ops.formats import has_mx
from pypto_moe.interfaces.runtime import dispatch
from pypto_moe.interfaces.runtime.launch import Launch
from pypto_moe.interfaces.runtime.npu import schedules
from pypto_moe.kernels.chips import ASCEND_910, Chip
from pypto_moe.kernels.tiling.problem import BUCKETS, EAGER_BUCKETS, MAX_TOKENS, Problem, bucket
from pypto_moe.tools.workloads.accuracy import Accuracy

Arguments = dict[str, Any]
OTHER_WEIGHTS = ("gate_weight", "shared_gate_weight", "w", "scale", "bias", "offset")

# Modelled cycles of a kernel that does next to nothing in each of so many dependent stages.
TRIVIAL_CYCLES = {1: 6503, 2: 15146, 3: 21497, 4: 29551, 5: 35313, 6: 44545}


class Draw:
    """Seeded zero-mean tensors. Without `values`, tensors are left unwritten and so take no memory."""

    def __init__(self, seed: int, values: bool) -> None:
        self.generator = torch.Generator().manual_seed(seed)
        self.values = values

    def normal(self, *shape: int, spread: float = 1.0, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        if not self.values:
            return torch.empty(shape, dtype=dtype)
        return torch.randn(shape, generator=self.generator).mul_(spread).to(dtype)

    def int8(self, *shape: int) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=torch.int8)
        return tensor.random_(-127, 128, generator=self.generator) if self.values else tensor

    def scale(self, *shape: int, around: float, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Factors that differ enough for a wrong or missing one to show."""
        return (torch.rand(shape, generator=self.generator) + 0.5).mul_(around).to(dtype)

    def float_weight(self, *shape: int, dtype: torch.dtype, transposed: bool) -> torch.Tensor:
        """A weight [..., in, out] that keeps a unit spread."""
        *stack, inputs, outputs = shape
        if transposed:
            return self.normal(*stack, outputs, inputs, spread=inputs**-0.5, dtype=dtype).mT
        return self.normal(*shape, spread=inputs**-0.5, dtype=dtype)

    def mx_weight(self, inputs: int, outputs: int, transposed: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """A weight [in, out] in MXFP8 and its scales, which differ from block to block."""
        if self.values:
            sizes = self.scale(inputs // 32, 1, outputs, around=0.8).square().mul_(inputs**-0.5)
            weight, scale = pypto_moe.quantize_mx((self.normal(inputs // 32, 32, outputs) * sizes).flatten(0, 1))
        else:
            weight = torch.empty(inputs, outputs, dtype=torch.float8_e4m3fn)
            scale = torch.empty(inputs // 64, outputs, 2, dtype=torch.uint8)
        if transposed:
            return weight.mT.contiguous().mT, scale.transpose(0, 1).contiguous().transpose(0, 1)
        return weight, scale

    def int8_weight(self, *shape: int, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        """A weight [..., in, out] and its scale, which together keep a unit spread."""
        return self.int8(*shape), self.scale(*shape[:-2], shape[-1], around=1 / (74 * shape[-2] ** 0.5), dtype=dtype)


@dataclass(frozen=True)
class Workload(abc.ABC):
    op: ClassVar[str]
    nz_weights: ClassVar[tuple[str, ...]] = ()
    quants: ClassVar[tuple[str, ...]] = ("w8a8",)
    token_ranges: ClassVar[tuple[int, ...]] = BUCKETS  # a token count for each compiled variant
    eager_ranges: ClassVar[tuple[int, ...]] = EAGER_BUCKETS

    model: MoEConfig
    tokens: int
    tp: int = 1
    dtype: torch.dtype = torch.bfloat16
    gate_dtype: torch.dtype = torch.float32
    quant: str = "w8a8"
    transposed: bool = False  # 16-bit or MXFP8 weights lie as [out, in]
    index_dtype: torch.dtype = torch.int64  # of hash routing's tensors
    is_eager: bool = False  # gets the variant of an eager call where the CPU tools would take that of a capture

    def __post_init__(self) -> None:
        checks.integer("--tokens", self.tokens, 1, MAX_TOKENS)
        if self.tp < 1 or self.model.intermediate % self.tp:
            raise ValueError(f"--tp must divide the intermediate size {self.model.intermediate}, got {self.tp}")

    @abc.abstractmethod
    def draw(self, draw: Draw) -> Arguments:
        """The op's keyword arguments, on the CPU."""

    @abc.abstractmethod
    def compare(self, arguments: Arguments, actual: Any, expected: Any) -> Accuracy: ...

    @abc.abstractmethod
    def compulsory_bytes(self, arguments: Arguments) -> int:
        """What any kernel must read and write, each byte once."""

    @abc.abstractmethod
    def arithmetic_us(self, arguments: Arguments, chip: Chip) -> float:
        """The matmuls at the chip's peak rate."""

    @property
    @abc.abstractmethod
    def stages(self) -> tuple[int, ...]:
        """For each launch, the steps that must follow one another on alternating kinds of core, or behind a barrier."""

    @classmethod
    def quants_for(cls, chip: Chip) -> tuple[str, ...]:
        """Those of `quants` that this chip and the installed PyPTO can run."""
        return tuple(quant for quant in cls.quants if quant != "mxfp8" or has_mx(chip))

    @classmethod
    def own_ranges(cls) -> list[tuple[int, bool]]:
        """A token count for each variant that no other op covers, and whether that variant is for eager calls."""
        return [(count, False) for count in cls.token_ranges] + [(count, True) for count in cls.eager_ranges]

    def arguments(self, seed: int = 0, values: bool = True) -> Arguments:
        return self.draw(Draw(seed, values))

    def to_device(self, arguments: Arguments, device: torch.device | str, nz: bool = True) -> Arguments:
        moved = {
            name: value.to(device) if isinstance(value, torch.Tensor) else value for name, value in arguments.items()
        }
        weights = self.nz_weights if nz and not self.transposed else ()
        return moved | {name: pypto_moe.to_nz(moved[name]) for name in weights if moved[name] is not None}

    def copied_weights(self, on_host: Arguments, device: torch.device) -> Arguments:
        """One more copy of the weights on a device. A 950 cannot clone an NZ tensor, so each comes from the host."""
        copies = {name: weight.to(device, copy=True) for name, weight in weights_of(on_host).items()}
        return weights_of(self.to_device(on_host | copies, device))

    def held_bytes(self, arguments: Arguments) -> int:
        """Of all weights and their scales."""
        return tensor_bytes(weights_of(arguments))

    def weight_bytes(self, arguments: Arguments) -> int:
        """Of those that one call reads."""
        return self.held_bytes(arguments)

    def call(self, arguments: Arguments) -> Any:
        return getattr(pypto_moe, self.op)(**arguments)

    def call_through(self, arguments: Arguments, handler: Callable[[Launch], object], chip: Chip = ASCEND_910) -> Any:
        with dispatch.intercept(handler, chip), schedules.as_captured(not self.is_eager):
            return self.call(arguments)

    def launches(self, chip: Chip = ASCEND_910) -> list[Launch]:
        """What the public call would launch. Nothing runs."""
        launches: list[Launch] = []
        self.call_through(self.arguments(values=False), launches.append, chip)
        return launches

    def prepare_for_model(self, launch: Launch) -> None:  # noqa: B027
        """Fill in any output of this launch that later loops depend on, other than a plan's."""

    def used_experts(self) -> int:
        """How many of the local routed experts get a token."""
        return 0

    def check(self, arguments: Arguments, actual: Any) -> Accuracy:
        """Compare a result with the plain torch reference. `arguments` are on the CPU."""
        return self.compare(arguments, actual, getattr(pypto_moe.reference, self.op)(**arguments))

    def check_interpreted(self, arguments: Arguments, actual: Any, chip: Chip) -> Accuracy:
        """Like `check`, for a result of the interpreter with the kernel for `chip`."""
        return self.check(arguments, actual)

    def floor_cycles(self, arguments: Arguments, chip: Chip = ASCEND_910) -> int:
        moving = self.compulsory_bytes(arguments) / chip.bytes_per_us
        return round(max(moving, self.arithmetic_us(arguments, chip)) * chip.cycles_per_us)

    def attainable_cycles(self, arguments: Arguments, chip: Chip = ASCEND_910) -> int:
        """The floor, or what the scheduler alone takes for these stages if that is more."""
        return max(self.floor_cycles(arguments, chip), sum(TRIVIAL_CYCLES[count] for count in self.stages))

    def for_verifying(self) -> "Workload":
        """The same kernel variants with few tokens, ending in a padded block."""
        ranges = self.eager_ranges if self.is_eager else self.token_ranges
        tokens = max((previous for previous in ranges[:-1] if previous < self.tokens), default=0) + 1
        return replace(self, tokens=min(tokens + 2, bucket(tokens, ranges)))

    def for_interpreting(self) -> "Workload":
        """The nearest workload that the interpreter can follow through the passes, in minutes and in memory."""
        return self

    @property
    def parallelism(self) -> str:
        return f"--tp {self.tp}" + ("" if self.quant == "w8a8" else f" --quant {self.quant}")

    @property
    def why_no_rival(self) -> str | None:
        """Why the stock ops cannot do this work. It depends on sizes and formats alone."""
        if self.for_stock().quant in ("w8a8", "none", "mxfp8"):
            return None
        return f"vLLM-Ascend has no torch_npu sequence for --quant {self.quant}"

    @property
    def why_no_golden(self) -> str | None:
        """Why a result is compared with the reference alone. If there is no reason, torch_npu must take the call."""
        return self.why_no_rival

    @property
    def why_no_golden_top_k(self) -> str | None:
        """Why the golden of an op with several steps takes its top-k from the reference."""
        return None

    @property
    def note(self) -> str | None:
        """What a reader of its figures must know."""
        return None

    def for_stock(self) -> "Workload":
        """The same work, with the weights in the format that a stock server holds."""
        return replace(self, quant="w8a8") if self.quant == "widened" else self

    def for_tuning(self, problem: Problem) -> "Workload":
        return replace(self, tokens=problem.typical_tokens)

    def draws(self) -> list["Workload"]:
        """What a tiling is timed on: several routings, where those change the time."""
        return [self]

    def forms(self) -> list["Workload"]:
        """This, and the same with each option that no model or flag selects."""
        return [self, replace(self, transposed=True)] if self.quant in ("none", "mxfp8") else [self]

    def unfused(self) -> list["Workload"]:
        """The separate ops that do the same work."""
        return []


def retiled(launch: Launch, tiling: Any) -> Launch:
    """The launch that the op would make with this tiling. A fixed schedule's scratch has a block for each place."""
    if (scratch := launch.tensors.get("place_results")) is not None:
        launch = launch.with_tensors(place_results=scratch.new_empty(tiling.places * tiling.block, scratch.shape[1]))
    return launch.with_tiling(tiling)


def weights_of(arguments: Arguments) -> Arguments:
    """The weights of every matmul, with their scales."""
    return {
        name: value
        for name, value in arguments.items()
        if value is not None and (name.removeprefix("shared_").startswith(("w13", "w2")) or name in OTHER_WEIGHTS)
    }


def tensor_bytes(arguments: Arguments) -> int:
    return sum(value.nbytes for value in arguments.values() if isinstance(value, torch.Tensor))
