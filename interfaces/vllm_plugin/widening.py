"""Serving a W8A8 shared expert from a widened copy: what that is compared with, and when the copy is refreshed."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.worker.worker_base import WorkerWrapperBase

from pypto_moe.interfaces.serving.widened_copy import LINEARS, WidenedCopy
from pypto_moe.interfaces.vllm_plugin.layer import swapped

# A worker's methods, of which each release has some. `apply_model` calls `get_model`.
UPDATES = ("wake_up", "update_weights", "finish_weight_update", "reset_weights", "get_model")
STALE = "pypto_moe_copies_are_stale"  # an attribute of the worker


class _Unquantised(torch.nn.Module):
    def __init__(self, linear: Any, dtype: torch.dtype) -> None:
        """Quantising an identity matrix loses nothing, so the stock product with one is the dequantised weight."""
        super().__init__()
        identity = torch.eye(len(linear.weight), dtype=dtype, device=linear.weight.device)
        self.matrix = linear.quant_method.apply(linear, identity, None)

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        return x @ self.matrix, None


@contextlib.contextmanager
def stock_in_16_bits(module: Any, dtype: torch.dtype) -> Iterator[None]:
    """The stock shared expert quantises no activation. Neither our copy nor our `dequantize` has a part in this."""
    with contextlib.ExitStack() as stack:
        for name in LINEARS:
            stack.enter_context(swapped(module._modules, name, _Unquantised(getattr(module, name), dtype)))
        yield


def _mark_after(worker: Any, owner: Any, method: str) -> None:
    """Each call of this object's method leaves the worker's copies stale, even one that fails half-way."""
    stock = getattr(owner, method)

    @functools.wraps(stock)
    def marking(*args: Any, **kwargs: Any) -> Any:
        try:
            return stock(*args, **kwargs)
        finally:
            vars(worker)[STALE] = True

    setattr(owner, method, marking)


def _hand_out_runner(wrapper: WorkerWrapperBase) -> Any:
    """This is how a function in `collective_rpc`, or a trainer in the worker's process, reaches the weights."""
    vars(wrapper.worker)[STALE] = True
    return wrapper.worker.model_runner


def _extension_methods(config: Any) -> list[str]:
    if not (name := config.parallel_config.worker_extension_cls):
        return []
    methods = inspect.getmembers(resolve_obj_by_qualname(name), inspect.isfunction)
    return [method for method, _ in methods if not method.startswith("__")]


def follow_updates(worker: Any, copies: list[WidenedCopy]) -> None:
    """Refresh the copies at the first step after any call that may change the weights, or lets its caller do so.

    A write through `.data` leaves no trace on a tensor, so we watch the calls. Only at a step are the weights sure to
    be awake and whole, and a trainer may make thousands of calls before it.
    """
    runner = worker.model_runner
    stock_step = runner.execute_model  # not the worker's, which Ray's compiled graphs skip

    @functools.wraps(stock_step)
    def execute_model(scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        if scheduler_output.total_num_scheduled_tokens and vars(worker).pop(STALE, False):
            for copy in copies:
                with contextlib.suppress(ValueError):  # scales that a sleep has discarded may hold anything
                    copy.refresh()
        return stock_step(scheduler_output, *args, **kwargs)

    runner.execute_model = execute_model
    WorkerWrapperBase.model_runner = property(_hand_out_runner)
    _mark_after(worker, runner, "reload_weights")  # a worker's calls this one, and 0.23 has no other
    for name in (*UPDATES, *_extension_methods(worker.vllm_config)):
        if hasattr(worker, name):
            _mark_after(worker, worker, name)
    for method in {linear.quant_method for copy in copies for linear in copy.linears}:
        _mark_after(worker, method, "process_weights_after_loading")
