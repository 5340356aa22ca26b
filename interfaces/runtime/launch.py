"""One kernel call, as data."""

import functools
import importlib
import logging
from typing import Any, NamedTuple

import torch

from pypto_moe.interfaces.runtime.tilings import Choice
from pypto_moe.kernels import releases
from pypto_moe.kernels.catalog import ROUTES, Kernel, Role
from pypto_moe.kernels.releases import Release
from pypto_moe.kernels.specs import W8A8
from pypto_moe.kernels.tiling.problem import Problem
from pypto_moe.kernels.tiling.space import trips_in_flight
from pypto_moe.kernels.tiling.table import Scheduling


class KernelError(RuntimeError):
    """PyPTO could not compile or run a kernel."""


@functools.cache
def _absent(device: torch.device) -> torch.Tensor:
    """See `kernels.jit.given`. No kernel reads it."""
    return torch.empty(1, 8, dtype=torch.int16, device=device)


@functools.cache
def dummy_value(device: torch.device) -> torch.Tensor:
    """What `kernels.jit.known_at_launch` reads, so that PyPTO keeps no schedule. Its values do not matter."""
    return torch.empty(1, 8, dtype=torch.int32, device=device)


class Launch(NamedTuple):
    kernel: Kernel
    tensors: dict[str, Any]  # by the kernel's names. An optional tensor is None or left out
    options: dict[str, Any]  # compile-time arguments, by the kernel's names
    choice: Choice | None = None  # of a tiling, if the kernel takes one
    most_rows: int = 0  # of any tensor that this variant writes, where that is less than the op's limits allow

    @property
    def tiling(self) -> Any:
        return self.choice and self.choice.tiling

    @property
    def problem(self) -> Problem | None:
        """What the tiling was chosen for."""
        return self.choice.problem if self.choice else None

    @property
    def scheduling(self) -> Scheduling:
        """The options of PyPTO's that the tiling's table or rule has chosen."""
        if self.choice is None:
            return Scheduling()
        chosen = self.choice.scheduling
        in_flight = None if chosen.stitch_function_max_num else trips_in_flight(self.choice.problem)
        return chosen._replace(stitch_function_max_num=in_flight) if in_flight else chosen

    @property
    def keeps_schedule(self) -> bool:
        return self.options.get("keeps_schedule", False)

    @property
    def first(self) -> torch.Tensor:
        """The kernel's first tensor, which every launch has."""
        return self.tensors[self.kernel.first]

    @property
    def keywords(self) -> dict[str, Any]:
        """The kernel's arguments that are not tensors."""
        if self.choice is None:
            return self.options
        keywords = {**self.options, "tiling": self.choice.tiling}
        if self.kernel.weights:  # PyPTO 0.2.0 logs an error at each launch under that policy
            is_wanted = bool(self.choice.scheduling.none_cacheable)
            keywords["none_cacheable"] = is_wanted and releases.installed() is not Release.WHEEL
        return keywords

    def arguments(self) -> list[torch.Tensor]:
        """The tensors as PyPTO takes them: in order, with a placeholder for each absent one."""
        absent = _absent(self.first.device)
        return [absent if tensor is None else tensor for tensor in map(self.tensors.get, self.kernel.tensors)]

    def having(self, *roles: Role) -> dict[str, torch.Tensor]:
        """The tensors that are present and have one of these roles, or any role if none is named."""
        names = (name for name, role in self.kernel.tensors.items() if role in roles or not roles)
        return {name: tensor for name in names if (tensor := self.tensors.get(name)) is not None}

    def cube_weights(self) -> dict[str, torch.Tensor]:
        """The weights that the cube loads as they are stored, and which may therefore be NZ."""
        is_unpacked = self.options.get("int4") or self.options.get("format", W8A8).needs_widening
        names = () if is_unpacked else self.kernel.weights
        weights = {name: weight for name in names if (weight := self.tensors.get(name)) is not None}
        if (gate := weights.get("gate_weight")) is not None and (gate.dtype != self.first.dtype or gate.itemsize > 2):
            del weights["gate_weight"]  # vector code casts it first, or it is fp32, which has no NZ
        return weights

    def own_columns(self, name: str) -> slice:
        """Those of an output that the kernel writes. The routes may lie in a wider matrix of the caller's."""
        if "columns" not in self.options or name not in ROUTES:
            return slice(None)
        first = self.options["columns"][ROUTES.index(name)]
        return slice(first, first + self.options["routing"].top_k)

    def place(self, name: str) -> int:
        """Among `arguments`."""
        return list(self.kernel.tensors).index(name)

    def with_tensors(self, **tensors: torch.Tensor | None) -> "Launch":
        return self._replace(tensors=self.tensors | tensors)

    def with_tiling(self, tiling: Any) -> "Launch":
        return self._replace(choice=self.choice and self.choice._replace(tiling=tiling, origin="on trial"))

    def with_options(self, **options: Any) -> "Launch":
        return self._replace(options=self.options | options)

    def suspected_entry(self) -> str:
        return self.choice.as_suspect() if self.choice else ""


@functools.cache
def load_kernel(kernel: Kernel) -> Any:
    """The jit function that a launch names. This imports PyPTO."""
    # PyPTO's import turns on debug messages for the whole program, unless the root logger has a handler.
    logging.root.addHandler(guard := logging.NullHandler())
    try:
        import pypto
    finally:
        logging.root.removeHandler(guard)

    from pypto_moe.kernels.jit import RELEASE

    if RELEASE is Release.WHEEL:
        # For a 950 it marks tiles as used for the last time that are read again, and tile fusion may then never write
        # them. So we turn that fusion off.
        pypto.pypto_impl.SetPassGlobalConfig("enable_vf", False)
    module, _, name = kernel.name.rpartition(":")
    return getattr(importlib.import_module(module or f"pypto_moe.kernels.{name}"), name)
