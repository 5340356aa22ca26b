"""The stand-in NPU with a clock, on which each op takes a planted time.

As on a chip, an op is faster while its weights are in L2, and PyPTO's early start hides a launch's set-up only behind
a stock op in the same graph. So a timing method that gets either wrong gets other times than the planted ones.
"""

import functools
import itertools
from collections import OrderedDict

import torch

from pypto_moe.interfaces.cpu import host
from pypto_moe.interfaces.runtime.npu import launcher
from pypto_moe.kernels.chips import Chip
from pypto_moe.tools.workloads import device, rivals

L2_BYTES = 1 << 20
FILLER_US, SET_UP_US, EMPTY_US, REPLAY_US, HOST_US = 50, 12, 3, 40, 20
KEPT_TRIP_US, REBUILT_TRIP_US = 0.25, 1.5
HOT_SHARE = 0.5  # of an op's time, if its weights are in L2


class Event:
    def __init__(self, chip):
        self.chip = chip

    def record(self):
        self.at = self.chip.now

    def synchronize(self):
        pass

    def elapsed_time(self, end):
        return (end.at - self.at) / 1000


class Graph(list):
    def __init__(self, chip):
        self.chip, self.noises = chip, itertools.cycle(chip.noises)
        chip.graph = self

    def replay(self):
        self.chip.now += REPLAY_US
        self.chip.after_stock_op, self.chip.noise = False, next(self.noises)
        for step in self:
            step()


class ClockedChip:
    """`ours(tokens, is_widened)` and `stock(tokens, has_shared_expert)` give the times. Only checks compute."""

    def __init__(self, torch_npu, launches, monkeypatch):
        self.ours, self.stock = lambda tokens, is_widened: 30, lambda tokens, has_shared_expert: 40
        self.noises, self.noise = [0], 0  # a graph's replays add these in turn to each of our calls
        self.slowdown = lambda now: 1
        self.now, self.l2, self.after_stock_op, self.is_checking = 0.0, OrderedDict(), False, False
        self.torch_npu, self.launches = torch_npu, launches
        torch_npu.npu.NPUGraph, torch_npu.npu.Event = lambda: Graph(self), lambda enable_timing: Event(self)
        monkeypatch.setattr(Chip, "l2_bytes", L2_BYTES)
        monkeypatch.setattr(device, "find", lambda index: torch.device("cpu"))
        for owner, name, wrapper in (
            (launcher, "run", self._launch),
            (rivals.Rival, "call", self._rival),
            (torch, "mm", self._mm),
            (device, "check_eager", self._check),
            (device, "check_replay", self._check),
        ):
            monkeypatch.setattr(owner, name, self._around(getattr(owner, name), wrapper))

    @staticmethod
    def _around(real, wrapper):
        return lambda *arguments, **keywords: wrapper(real, *arguments, **keywords)

    def _queue(self, step):
        self.graph.append(step) if self.torch_npu.is_capturing else step()

    def _read(self, weights):
        """Whether they were all in L2."""
        were_there = bool(weights) and all(weight.data_ptr() in self.l2 for weight in weights)
        for weight in weights:
            self.l2[weight.data_ptr()] = weight  # held, so that no other tensor gets its address
            self.l2.move_to_end(weight.data_ptr())
        while sum(weight.nbytes for weight in self.l2.values()) > L2_BYTES:
            self.l2.popitem(last=False)
        return were_there

    def _spend(self, us, weights, is_stock):
        self.now += us * (HOT_SHARE if self._read(weights) else 1) * self.slowdown(self.now)
        self.after_stock_op = is_stock

    def _check(self, real, *arguments, **keywords):
        self.is_checking = True
        try:
            return real(*arguments, **keywords)
        finally:
            self.is_checking = False

    def _mm(self, real, x, weight, **keywords):
        if self.is_checking:
            return real(x, weight, **keywords)
        self._queue(functools.partial(self._spend, FILLER_US, [weight], True))

    def _rival(self, real, rival, arguments):
        is_layer = "shared_w2" in arguments
        tokens, has_shared = rival.workload.tokens, arguments.get("shared_w2" if is_layer else "w2") is not None
        weights = [arguments[name] for name in ("gate_weight", "w13", "w2") if arguments.get(name) is not None]
        self._queue(functools.partial(self._spend, self.stock(tokens, has_shared), weights, True))

    def _launch(self, real, launch):
        real(launch)
        if self.is_checking:
            return self._queue(functools.partial(host.interpret, launch))
        native, is_captured = self.launches.pop(), self.torch_npu.is_capturing
        weights = [weight for name in launch.kernel.weights if (weight := launch.tensors.get(name)) is not None]
        if launch.kernel.name == "empty":
            us = EMPTY_US + (len(launch.first) - 1) * (KEPT_TRIP_US if native.is_kept else REBUILT_TRIP_US)
        else:
            w2 = launch.tensors.get("w2")
            us = self.ours(len(launch.first), w2 is not None and w2.is_floating_point())
        starts_early = is_captured and native.options.get("launch_early_mode", 0) != 2

        def step():
            self.now += 0 if starts_early and self.after_stock_op else SET_UP_US
            self.now += self.noise if is_captured else HOST_US
            self._spend(us, weights, False)

        self._queue(step)
