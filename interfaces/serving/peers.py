"""The ranks that run the same MoE layers, and so must decide alike."""

import contextlib
import itertools
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch

from pypto_moe.interfaces.runtime import failures
from pypto_moe.interfaces.serving.trial import Unfit

IN_STEP = timedelta(minutes=2)  # to wait for ranks that have just exchanged something with us
APART = timedelta(minutes=30)  # and for ranks that may still be loading or compiling

Result = TypeVar("Result")


class Peers:
    def __init__(self, group: torch.distributed.ProcessGroup) -> None:
        """`group` works on the CPU, so the ranks can agree whatever state their NPUs are in."""
        self.group, self._meetings = group, itertools.count()
        self.ranks = torch.distributed.get_process_group_ranks(group)

    def all_arrive(self, patience: timedelta) -> bool:
        """A barrier that gives up. The first rank to know the answer stores it, so a late one gets the same."""
        store, key = self.group.get_group_store(), f"pypto-moe/{next(self._meetings)}"
        if store.add(f"{key}/arrived", 1) == len(self.ranks):
            store.compare_set(key, "", "all")
        with contextlib.suppress(RuntimeError):  # the time is up
            store.wait([key], patience)
        return bool(store.compare_set(key, "", "not all") == b"all")

    def gather(self, value: Result, patience: timedelta = APART) -> list[Result]:
        """Each rank's value."""
        if not self.all_arrive(patience):
            raise RuntimeError(
                f"pypto-moe waited {patience} for the other ranks, which may be stuck in an exchange that one rank "
                f"has left. Unset PYPTO_MOE_VLLM, and use the stock model, to serve without it. This rank had: {value}"
            )
        values: list[Any] = [None] * len(self.ranks)
        torch.distributed.all_gather_object(values, value, group=self.group)
        return values

    def attempt(self, step: Callable[[], Result], what: str, exchanges: bool = True) -> list[Result]:
        """Each rank's result of `step`. If it fails on one rank, it raises Unfit on all.

        A rank whose launch fails goes on through the step, so that no other waits for it in an exchange.
        """
        result: Any = None
        with failures.surviving() as errors:
            try:
                result = step()
            except Exception as error:  # the stock layer's, or the runtime's
                errors.append(error)
        fault = f"{type(errors[0]).__name__}: {errors[0]}" if errors else None
        outcomes = self.gather((result, fault), IN_STEP if exchanges else APART)
        for rank, (_, fault) in zip(self.ranks, outcomes, strict=True):
            if fault:
                raise Unfit(f"{what} failed on rank {rank}: {fault}")
        return [result for result, _ in outcomes]
