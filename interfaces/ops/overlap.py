"""Whether an op's outputs share memory with its other arguments, in an eager call and while tracing alike."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy
from torch import Tensor


def _span(tensor: Tensor, start: Any) -> tuple[Any, Any]:
    """From its first byte to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.element_size()


def _as_array(tensor: Tensor, start: Any) -> numpy.ndarray:
    """An array with these addresses, for NumPy to reason about. It is never read."""
    size = tensor.element_size()
    layout = {"shape": tuple(map(int, tensor.shape)), "strides": tuple(int(step) * size for step in tensor.stride())}
    interface = {"data": (int(start) + 64, True), "typestr": f"|V{size}", "version": 3, **layout}  # 0 is no address
    return numpy.asarray(SimpleNamespace(__array_interface__=interface))


def _starts(first: Tensor, second: Tensor, is_real: bool) -> tuple[Any, Any] | None:
    if is_real:
        return first.data_ptr(), second.data_ptr()
    if first.untyped_storage() is not second.untyped_storage():  # a traced tensor has a storage, but no address
        return None
    return first.storage_offset() * first.element_size(), second.storage_offset() * second.element_size()


def _overlap(output: Tensor, other: Tensor, both_written: bool, is_real: bool) -> bool:
    starts = _starts(output, other, is_real)
    if starts is None or output.numel() == 0 or other.numel() == 0:
        return False
    (begin, end), (other_begin, other_end) = _span(output, starts[0]), _span(other, starts[1])
    if begin >= other_end or other_begin >= end:
        return False
    # An input may lie in the gaps of an output, since it is copied if it has gaps of its own.
    return both_written or numpy.shares_memory(_as_array(output, begin), _as_array(other, other_begin))


def _are_far_apart(tensors: list[Tensor]) -> bool:
    """The quick answer for nearly every eager call."""
    starts = list(map(Tensor.data_ptr, tensors))
    ends = [at + t.nbytes if t.is_contiguous() else _span(t, at)[1] for at, t in zip(starts, tensors, strict=True)]
    return all(map(int.__le__, sorted(ends), sorted(starts)[1:]))


def require_disjoint(arguments: Mapping[str, Any], outputs: tuple[str, ...], is_real: bool) -> None:
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    if is_real and _are_far_apart(list(tensors.values())):
        return
    for name in reversed(outputs):
        if (output := tensors.pop(name, None)) is not None:
            for other_name, other in tensors.items():
                if _overlap(output, other, other_name in outputs, is_real):
                    raise ValueError(f"{name} must have memory of its own, but it overlaps {other_name}")
