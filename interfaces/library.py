"""Registration of the `torch.ops.pypto_moe` operators."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

# torch.library.custom_op would add more time to each call than all of our own checks take.
_library = torch.library.Library("pypto_moe", "DEF")


def operator(*mutates: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Register `_name` as `torch.ops.pypto_moe.name`, which writes the named arguments and returns nothing."""

    def register(function: Callable[..., None]) -> Callable[..., None]:
        name = function.__name__.removeprefix("_")
        _library.define(
            name + torch.library.infer_schema(function, mutates_args=mutates), tags=(torch.Tag.pt2_compliant_tag,)
        )
        _library.impl(name, function, "CompositeExplicitAutograd")
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")  # inference only
        torch.library.register_fake(f"pypto_moe::{name}", lambda *args, **kwargs: None, lib=_library)
        return getattr(torch.ops.pypto_moe, name).default

    return register


def allow_in_graph(function: Function) -> Function:
    """`torch.compiler.allow_in_graph`, keeping the function's type."""
    return torch.compiler.allow_in_graph(function)
