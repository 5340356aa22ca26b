"""Checks of types, shapes and options.

All but `values_within` read no tensor's values, so they also run while tracing.
"""

import functools
import math
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy
import torch

from pypto_moe.kernels import specs
from pypto_moe.kernels.tiling.problem import MAX_TOKENS

MAX_WIDTH = 16384  # of the hidden and intermediate axes
MAX_EXPERTS = 1024

FP32 = (torch.float32,)
INT8 = (torch.int8,)
INT32 = (torch.int32,)
INDEX = (torch.int32, torch.int64)
FLOAT16 = (torch.bfloat16, torch.float16)
FLOAT = (*FLOAT16, *FP32)
FP32_OR_BF16 = (torch.float32, torch.bfloat16)

# A size, or the name of an axis whose size is free.
Shape = tuple[int | str, ...]


Checked = TypeVar("Checked")
REAL_TENSORS = frozenset((torch.Tensor, torch.nn.Parameter))
KNOWN_TYPES = REAL_TENSORS | {int, bool, float, str, type(None)}


def remembered(check: Callable[..., Checked]) -> Callable[..., Checked]:
    """Run a check once for arguments like these: equal options, and tensors of equal shape, dtype and device."""
    results: dict[tuple[Any, ...], Checked] = {}

    @functools.wraps(check)
    def lookup(*arguments: Any, **keywords: Any) -> Checked:
        values = (*arguments, *keywords.values())
        if not KNOWN_TYPES.issuperset(kinds := tuple(map(type, values))):  # being traced, or wrong
            return check(*arguments, **keywords)
        if not REAL_TENSORS.isdisjoint(kinds):
            values = tuple([(x.shape, x.dtype, x.device) if type(x) in REAL_TENSORS else x for x in values])
        if (result := results.get(key := (kinds, values, *keywords))) is None:
            if len(results) > 4096:
                results.clear()
            result = results[key] = check(*arguments, **keywords)
        return result

    return lookup


def is_true(condition: bool | torch.SymBool) -> bool:
    """While tracing, a condition on a size that is not known yet counts as true, and the graph asserts it."""
    if not isinstance(condition, torch.SymBool):  # under torch.jit.trace it is a tensor
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import expect_true  # slow to import

    return expect_true(condition)


def _shape_text(shape: Sequence[object]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def _matches(actual: torch.Size, shape: Shape) -> bool:
    if len(actual) != len(shape):
        return False
    for axis, wanted in enumerate(shape):  # twice as fast as all()
        if type(wanted) is not str and not is_true(actual[axis] == wanted):
            return False
    return True


def tensor(
    name: str, value: Any, dtypes: tuple[torch.dtype, ...], shape: Shape, device: torch.device | None
) -> torch.Size:
    """Check one tensor and return its shape. `device` is that of the op's first tensor, or None for that tensor."""
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, got {value.dtype}")
    actual = value.shape
    if not _matches(actual, shape):
        raise ValueError(f"{name} must have shape {_shape_text(shape)}, got {_shape_text(actual)}")
    if device is None:
        if not value.is_cpu and value.device.type not in ("npu", "cpu", "meta"):
            raise ValueError(f"{name} must be on an NPU or the CPU, got {value.device}")
    elif value.device != device:
        raise ValueError(f"{name} must be on {device} like the other tensors, got {value.device}")
    return actual


def output(
    name: str, value: torch.Tensor | None, dtype: torch.dtype, shape: tuple[int, int], device: torch.device
) -> torch.Tensor:
    """The caller's output tensor, checked, or a new one."""
    if value is None:
        return torch.empty(*shape, dtype=dtype, device=device)
    tensor(name, value, (dtype,), shape, device)
    return value


def size(name: str, axis: str, value: int, most: int, least: int = 1) -> None:
    if not (is_true(value >= least) and is_true(value <= most)):
        raise ValueError(f"{name} must have {least} to {most} {axis}, got {value}")


def token_matrix(name: str, value: Any, dtypes: tuple[torch.dtype, ...], axis: str, widest: int) -> tuple[int, int]:
    """Check the tensor that fixes an op's device and token count, and return its shape."""
    num_tokens, width = tensor(name, value, dtypes, ("T", axis), None)
    size(name, "tokens", num_tokens, MAX_TOKENS, least=0)
    size(name, "columns", width, widest)
    return num_tokens, width


def integer(name: str, value: Any, least: int, most: int) -> int:
    if isinstance(value, bool | numpy.bool_ | torch.Tensor) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    number = operator.index(value)
    if not (is_true(number >= least) and is_true(number <= most)):
        raise ValueError(f"{name} must be from {least} to {most}, got {number}")
    return number


def count(name: str, value: Any, most: int) -> int:
    """Like `integer` from 0, but a size that is symbolic while tracing stays so."""
    if isinstance(value, torch.SymInt) and is_true(value >= 0) and is_true(value <= most):
        return cast(int, value)
    return integer(name, value, 0, most)


def real(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real | torch.SymFloat | torch.SymInt):
        raise TypeError(f"{name} must be a float, got {type(value).__name__}")
    if not math.isfinite(number := float(value)):
        raise ValueError(f"{name} must be finite, got {number}")
    return number


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | numpy.bool_):
        raise TypeError(f"{name} must be a bool, got {type(value).__name__}")
    return bool(value)


one_of = specs.require_member


def values_within(name: str, values: torch.Tensor, least: int, most: int) -> None:
    """This reads the values on the host, so an op calls it only where `dispatch.sees_values`."""
    outside = values[(values < least) | (values > most)]
    if len(outside):
        raise ValueError(f"{name} must hold values from {least} to {most}, got {outside[0].item()}")
