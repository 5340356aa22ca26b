"""Registration of the `torch.ops.pypto_moe` operators."""

import dataclasses
import functools
import inspect
import json
from collections.abc import Callable
from typing import Any

import torch
import wrapt

from pypto_moe.interfaces.ops import gradients, overlap
from pypto_moe.kernels.specs import Function

# torch.library.custom_op would add more time to each call than all of our own checks take.
_library = torch.library.Library("pypto_moe", "DEF")


def flatten(spec: Any) -> str:
    """A torch schema cannot carry a dataclass, so an operator takes each spec as text."""
    return json.dumps(dataclasses.asdict(spec))


@functools.lru_cache(maxsize=256)
def unflatten(kind: Callable[..., Any], text: str) -> Any:
    return kind(**json.loads(text))


def operator(*outputs: str) -> Callable[[Callable[..., None]], Callable[..., list[Any]]]:
    """Register `_name` as `torch.ops.pypto_moe.name`, which writes the named arguments and returns nothing.

    The operator takes one more argument, last: whether an output is the caller's, and so could overlap another tensor.
    The function that takes the place of `_name` calls it, and returns those outputs.
    """

    def register(function: Callable[..., None]) -> Callable[..., list[Any]]:
        name, parameters = function.__name__.removeprefix("_"), tuple(inspect.signature(function).parameters)

        def run(*arguments: Any) -> None:
            if arguments[-1]:
                overlap.require_disjoint(dict(zip(parameters, arguments, strict=False)), outputs, is_real=True)
            function(*arguments[:-1])

        def trace(*arguments: Any) -> None:
            # torch.compile may hand `run` a copy of an output, which overlaps nothing. So this looks too.
            overlap.require_disjoint(dict(zip(parameters, arguments, strict=False)), outputs, is_real=False)

        schema = torch.library.infer_schema(function, mutates_args=outputs)
        _library.define(
            name + schema.replace(") -> ()", ", bool has_given_output) -> ()"), tags=(torch.Tag.pt2_compliant_tag,)
        )
        _library.impl(name, run, "CompositeExplicitAutograd")
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"pypto_moe::{name}", trace, lib=_library)
        registered, places = getattr(torch.ops.pypto_moe, name).default, list(map(parameters.index, outputs))
        tensors = [key for key, kind in function.__annotations__.items() if kind in (torch.Tensor, torch.Tensor | None)]
        inputs = [parameters.index(key) for key in tensors if key not in outputs]

        def call(*arguments: Any) -> list[Any]:
            registered(*arguments)
            results = [arguments[place] for place in places]
            if not torch.is_grad_enabled():
                return results
            tracked = [x for place in inputs if (x := arguments[place]) is not None and x.requires_grad]
            return [gradients.tied(result, name, tracked) for result in results] if tracked else results

        return call

    return register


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
