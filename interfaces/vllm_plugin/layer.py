"""What the plugin needs of one stock MoE layer. Each module in `releases` provides it in that release's names."""

import abc
import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from pypto_moe.interfaces.vllm_plugin.shared_tokens import SharedTokens
from pypto_moe.kernels.specs import Routing

Reasons = dict[str, Any]  # each reason, and whether it applies
_ABSENT = object()


def first(reasons: Reasons) -> str | None:
    return next((reason for reason, applies in reasons.items() if applies), None)


@contextlib.contextmanager
def swapped(names: dict[str, Any], name: str, value: Any) -> Iterator[None]:
    """Give a name another value for a while. In an object's `vars`, it hides the method of that name."""
    before, names[name] = names.get(name, _ABSENT), value
    try:
        yield
    finally:
        if before is _ABSENT:
            del names[name]
        else:
            names[name] = before


class Steps(NamedTuple):
    """The steps of one call that the layer is not to run itself."""

    logits: Tensor | None = None
    shared: Tensor | None = None  # this rank's part of the shared expert's result
    route: Callable[[Tensor], tuple[Tensor, Tensor]] | None = None  # logits -> weights, ids
    experts: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None  # x, weights, ids -> result, after an all-gather


class Layer(abc.ABC):
    module: Any  # what the block calls
    config: Any  # vLLM's FusedMoEConfig
    experts: Any  # holds the routed experts' weights
    router: Any  # holds the top-k's options and its `e_score_correction_bias`
    own_gate: Any  # the gate, if the layer runs it. Otherwise the block does
    shared: Any  # the shared expert, if there is one
    hidden: int  # the width that the gate and the shared expert see. The routed experts may see a projection
    shared_tokens = SharedTokens()
    sequence_parallel: bool  # each tensor-parallel rank brings its share of a batch

    @abc.abstractmethod
    def obstacles(self) -> Reasons:
        """To any op of ours."""

    @abc.abstractmethod
    def routing_obstacles(self) -> Reasons:
        """To our top-k."""

    @abc.abstractmethod
    def shared_obstacles(self) -> Reasons:
        """To our shared expert."""

    @abc.abstractmethod
    def shared_advantages(self) -> Reasons:
        """What the stock shared expert does that one launch with the gate would give up."""

    @abc.abstractmethod
    def expert_obstacles(self) -> Reasons:
        """To our routed experts."""

    @abc.abstractmethod
    def batch_is_share(self) -> bool:
        """Whether MC2 and all-to-all take the present batch as this rank's share, and so do not split it."""

    @abc.abstractmethod
    def routing(self) -> Routing:
        """What the stock top-k would do now. Only for a layer without `routing_obstacles`."""

    @abc.abstractmethod
    def expert_map(self) -> Tensor | None:
        """Each expert's place on this rank now, if the rank has only some of them."""

    @abc.abstractmethod
    def load_counters(self) -> list[Tensor]:
        """What expert balancing has counted so far, if it is on."""

    @abc.abstractmethod
    def install(self, choose_steps: Callable[[Tensor], Steps]) -> None:
        """Ask for the steps at each call, inside vLLM's MoE operator, which torch.compile does not look into."""

    @abc.abstractmethod
    def __call__(self, x: Tensor, logits: Tensor) -> Tensor:
        """Call the layer as its block would."""
