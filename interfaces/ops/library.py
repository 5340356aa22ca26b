"""Registration of the `torch.ops.pypto_moe` operators."""

import dataclasses
import functools
import inspect
import json
from collections.abc import Callable, Iterator
from typing import Any

import torch
import wrapt

from pypto_moe.interfaces.ops import gradients, overlap
from pypto_moe.interfaces.ops.launches import run_on_cpu
from pypto_moe.interfaces.runtime import dispatch
from pypto_moe.interfaces.runtime.launch import Launch
from pypto_moe.kernels.specs import Function

Launches = Callable[..., Iterator[Launch]]

# torch.library.custom_op would add more time to each call than all of our own checks take.
_library = torch.library.Library("pypto_moe", "DEF")


def flatten(spec: Any) -> str:
    """A torch schema cannot carry a dataclass, so an operator takes each spec as text."""
    return json.dumps(dataclasses.asdict(spec))


@functools.lru_cache(maxsize=256)
def unflatten(kind: Callable[..., Any], text: str) -> Any:
    return kind(**json.loads(text))


class Operator:
    """`torch.ops.pypto_moe.name`, from a generator `_name` of its launches. It writes `outputs`, and returns nothing.

    It takes one more argument, last: whether an output is the caller's, and so could overlap another tensor.
    """

    def __init__(self, launches: Launches, outputs: tuple[str, ...]) -> None:
        self.name, self.launches, self.outputs = launches.__name__.removeprefix("_"), launches, outputs
        signature = inspect.signature(launches)
        self.parameters = tuple(signature.parameters)
        self.output_places = list(map(self.parameters.index, outputs))
        self.input_places = [
            place
            for place, (name, parameter) in enumerate(signature.parameters.items())
            if parameter.annotation in (torch.Tensor, torch.Tensor | None) and name not in outputs
        ]

        def prototype() -> None: ...

        vars(prototype)["__signature__"] = signature.replace(return_annotation=None)
        schema = torch.library.infer_schema(prototype, mutates_args=outputs)
        schema = schema.replace(") -> ()", ", bool has_given_output) -> ()")
        _library.define(self.name + schema, tags=(torch.Tag.pt2_compliant_tag,))
        _library.impl(self.name, self._run, "CompositeExplicitAutograd")
        _library.impl(self.name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"pypto_moe::{self.name}", self._trace, lib=_library)
        self.registered = getattr(torch.ops.pypto_moe, self.name).default

    def _run(self, *arguments: Any) -> None:
        if arguments[-1]:
            overlap.require_disjoint(dict(zip(self.parameters, arguments, strict=False)), self.outputs, is_real=True)
        for launch in self.launches(*arguments[:-1]):
            dispatch.run(launch, run_on_cpu)

    def _trace(self, *arguments: Any) -> None:
        """torch.compile may hand `_run` a copy of an output, which overlaps nothing. So this looks too."""
        overlap.require_disjoint(dict(zip(self.parameters, arguments, strict=False)), self.outputs, is_real=False)

    def __call__(self, *arguments: Any) -> list[Any]:
        """Returns the outputs."""
        self.registered(*arguments)
        results = [arguments[place] for place in self.output_places]
        if not torch.is_grad_enabled():
            return results
        tracked = [x for place in self.input_places if (x := arguments[place]) is not None and x.requires_grad]
        return [gradients.tied(result, self.name, tracked) for result in results] if tracked else results


def operator(*outputs: str) -> Callable[[Launches], Operator]:
    return functools.partial(Operator, outputs=outputs)


def allow_in_graph(function: Function) -> Function:
    """Have torch.compile record a call of this op as a whole, and not trace its checks.

    torch.compile always traces the function that it is given, which may be the op itself. So users get a wrapper.
    """

    @functools.wraps(function)
    def op(*arguments: Any, **keywords: Any) -> Any:
        return function(*arguments, **keywords)

    wrapper: Any = op
    wrapper.__code__ = wrapper.__code__.replace(co_name=op.__name__)  # torch.compile limits each code object's graphs
    # Importing torch._dynamo takes a second, which a program that never compiles should not pay.
    wrapt.register_post_import_hook(lambda dynamo: dynamo.allow_in_graph(function), "torch._dynamo")
    return wrapper
