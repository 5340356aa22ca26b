"""The sizes and options of a model's MoE layers. Imports no torch."""

from dataclasses import dataclass

from pypto_moe.kernels.specs import Activation, Routing

SWIGLU = Activation()


@dataclass(frozen=True, kw_only=True)
class MoEConfig:
    hidden: int
    experts: int
    intermediate: int  # of one expert, before any split across ranks
    routing: Routing
    has_bias: bool = True
    hash_vocabulary: int = 0  # tokens in the table of a layer that routes by token id
    activation: Activation = SWIGLU
    shared_experts: int = 1
    shared_intermediate: int | None = None  # of all shared experts together, where they are not as wide as routed ones
    shared_activation: Activation = SWIGLU
    gated_shared: bool = False  # a sigmoid gate weights the shared expert's result

    @property
    def top_k(self) -> int:
        return self.routing.top_k

    @property
    def shared_width(self) -> int:
        """The intermediate size of the shared expert before any split across ranks, or 0 if there is none."""
        return self.shared_experts and (self.shared_intermediate or self.intermediate * self.shared_experts)
