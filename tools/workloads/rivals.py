"""What a workload is timed against: the same work as vLLM-Ascend runs it."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from pypto_moe.tools.workloads import stock, vllm_kernels
from pypto_moe.tools.workloads.base import Arguments, Workload
from pypto_moe.tools.workloads.decode import MoeFusion
from pypto_moe.tools.workloads.layer import MoeLayer


def _types_after_loading(arguments: Arguments) -> dict[str, torch.dtype]:
    """vLLM-Ascend casts these once, when it loads a model. A cast in each call would slow the rival."""
    types = dict.fromkeys(("w13_scale", "shared_w13_scale", "e_score_bias", "e_score_correction_bias"), torch.float32)
    types |= {"tid2eid": torch.int32, "input_ids": torch.int64}
    if (x := arguments.get("hidden_states")) is not None:
        if x.dtype != torch.bfloat16:
            types |= dict.fromkeys(("w2_scale", "shared_w2_scale"), torch.float32)
        if "gate_weight" in arguments and arguments["gate_weight"].dtype != x.dtype:
            types["gate_weight"] = torch.float32
    return types


@dataclass(frozen=True)
class Rival:
    workload: Workload  # in the format that the stock ops take

    def arguments(self, seed: int = 0) -> Arguments:
        """On the CPU."""
        drawn = self.workload.arguments(seed)
        for name, dtype in _types_after_loading(drawn).items():
            if drawn.get(name) is not None and drawn[name].itemsize > 1:  # an MXFP8 scale stays one byte
                drawn[name] = drawn[name].to(dtype)
        return drawn

    def call(self, arguments: Arguments) -> Any:
        return stock.SEQUENCES[self.workload.op](**arguments, exact=False)

    def _kernels(self, are_found: bool) -> list[vllm_kernels.Kernel]:
        wanted = stock.faster_kernels(self.workload.arguments(values=False))
        if isinstance(self.workload, MoeLayer) and self.workload.model.gated_shared and self.workload.tp == 1:
            wanted.append(vllm_kernels.GATE_AND_ADD)
        return [kernel for kernel in dict.fromkeys(wanted) if (vllm_kernels.find(kernel) is not None) == are_found]

    @property
    def vllm_kernels(self) -> list[str]:
        """Those of vLLM-Ascend's own kernels that `call` uses."""
        return [kernel.name for kernel in self._kernels(are_found=True)]

    @property
    def missing(self) -> list[str]:
        """Those that it lacks. With any, a server is faster than this rival, and only a loss to it means anything."""
        return [f"{kernel.name} for {kernel.step}" for kernel in self._kernels(are_found=False)]

    @property
    def caveats(self) -> list[str]:
        return [
            f"vLLM-Ascend does {kernel.step} in one launch, so it is faster than this torch_npu sequence. "
            + (
                f"To compare with it, install a release of vLLM-Ascend that has {kernel.name}."
                if kernel.is_usable
                else f"We cannot call its {kernel.name} for this chip and these weights."
            )
            for kernel in self._kernels(are_found=False)
        ]

    def without_shared_expert(self) -> "Rival | None":
        """What is left on the main stream where a server runs the shared expert on a second one."""
        model = self.workload.model
        if not isinstance(self.workload, MoeFusion | MoeLayer) or not model.shared_experts:
            return None
        return Rival(replace(self.workload, model=replace(model, shared_experts=0, gated_shared=False)))


def rival_of(workload: Workload) -> Rival:
    if cause := workload.why_no_rival:
        raise ValueError(cause)
    return Rival(workload.for_stock())
