"""The ops have no gradient. A backward pass that reaches one must fail, or its other gradients would be wrong."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


# An operator, so that torch.compile can trace the backward pass, and only running it fails.
@torch.library.custom_op("pypto_moe::no_gradient", mutates_args=())
def _no_gradient(gradient: Tensor, op: str) -> Tensor:
    raise RuntimeError(
        f"pypto_moe.{op} has no gradient: the ops of pypto-moe are for inference. Detach its inputs or its result, or "
        "train with the model's own MoE code."
    )


_no_gradient.register_fake(lambda gradient, op: gradient.new_empty(()))


class _Result(torch.autograd.Function):
    """Ties an op's output to its inputs."""

    @staticmethod
    def forward(context: Any, output: Tensor, op: str, in_place: bool, *inputs: Tensor) -> Tensor:
        context.op, context.inputs = op, [(tensor.shape, tensor.dtype) for tensor in inputs]
        if not in_place:
            return output.detach()
        context.mark_dirty(output)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        never = _no_gradient(gradient, context.op)
        return None, None, None, *(never.to(dtype).expand(shape) for shape, dtype in context.inputs)


def tied(output: Tensor | None, op: str, inputs: Sequence[Tensor]) -> Tensor | None:
    """`output`, as a result of these inputs that require a gradient."""
    if output is None or not output.is_floating_point():
        return output
    if output.is_inference():  # autograd keeps no history for it
        output = output.clone()
    elif output._base is None and output.grad_fn is not None:
        output.detach_()  # a buffer that is written at every call would keep the history of all
    try:
        return _Result.apply(output, op, True, *inputs)
    except RuntimeError:  # autograd allows no write to this tensor of the caller's, such as a part of a `split`
        return _Result.apply(output.detach(), op, False, *inputs)
