"""Keeps the widened copies current. A write through `.data` leaves no trace on a tensor, so we watch the calls."""

import contextlib
import inspect
from typing import Any

from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.worker.worker_base import WorkerWrapperBase

from pypto_moe.interfaces.serving.widened_copy import WidenedCopy, call_after
from pypto_moe.interfaces.vllm_plugin.layer import swapped

# Each release has some of these methods. After the first kind, the new weights are whole.
RELOADS = ("reload_weights", "finish_weight_update", "reset_weights")
# After these, the weights may still sleep, or their caller may be about to write them. `apply_model` calls the last.
OPENINGS = ("wake_up", "update_weights", "get_model")


def _extension_methods(config: Any) -> list[str]:
    if not (name := config.parallel_config.worker_extension_cls):
        return []
    methods = inspect.getmembers(resolve_obj_by_qualname(name), inspect.isfunction)
    return [method for method, _ in methods if not method.startswith("__")]


def _hand_out_runner(wrapper: WorkerWrapperBase) -> Any:
    """This is how a function in `collective_rpc`, or a trainer in the worker's process, reaches the weights."""
    if updates := vars(wrapper.worker).get("pypto_moe_updates"):
        updates.refresh_at_next_step()
    return wrapper.worker.model_runner


class WeightUpdates:
    def __init__(self, runner: Any, copies: list[WidenedCopy]) -> None:
        self.runner, self.copies = runner, copies
        self.waiting = contextlib.ExitStack()  # while the next step is ours

    def refresh(self, *_: Any, **__: Any) -> None:
        for copy in self.copies:
            copy.refresh()

    def refresh_at_next_step(self, *_: Any, **__: Any) -> None:
        """Only then are the weights sure to be awake and whole, and a trainer may make thousands of calls before it."""
        # The runner's method and not the worker's, which Ray's compiled graphs skip.
        if vars(self.runner).get("execute_model") != self._step:
            self.waiting.enter_context(swapped(vars(self.runner), "execute_model", self._step))

    def _step(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        self.waiting.close()
        stock_step = self.runner.execute_model
        if scheduler_output.total_num_scheduled_tokens:
            with contextlib.suppress(ValueError):  # scales that a sleep has discarded may hold anything
                self.refresh()
        else:
            self.refresh_at_next_step()
        return stock_step(scheduler_output, *args, **kwargs)


def follow_updates(worker: Any, copies: list[WidenedCopy]) -> None:
    worker.pypto_moe_updates = updates = WeightUpdates(worker.model_runner, copies)
    WorkerWrapperBase.model_runner = property(_hand_out_runner)
    for name in RELOADS:
        # A worker's `reload_weights` calls its runner's, and 0.23 has only the runner's.
        if owner := next((each for each in (worker.model_runner, worker) if hasattr(each, name)), None):
            call_after(owner, name, updates.refresh)
    for name in (*OPENINGS, *_extension_methods(worker.vllm_config)):
        if hasattr(worker, name):
            call_after(worker, name, updates.refresh_at_next_step)
