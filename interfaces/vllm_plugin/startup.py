"""What our ops must pass on the user's own chip before they serve. Every rank takes the same steps."""

import contextlib
import functools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from vllm import envs
from vllm.distributed import get_tp_group

from pypto_moe.interfaces.runtime import npu, targets
from pypto_moe.interfaces.runtime.log import logger
from pypto_moe.interfaces.runtime.npu import schedules
from pypto_moe.interfaces.serving import choices, self_check, stored_timings, timing
from pypto_moe.interfaces.serving.choices import EAGER, REPLAY, Choices, Timings
from pypto_moe.interfaces.serving.peers import Peers
from pypto_moe.interfaces.serving.summary import layer_names
from pypto_moe.interfaces.serving.trial import STOCK, WIDENED, Unfit
from pypto_moe.interfaces.vllm_plugin import device_limits, model_code
from pypto_moe.interfaces.vllm_plugin.deployment import Deployment
from pypto_moe.interfaces.vllm_plugin.exchange import most_tokens
from pypto_moe.interfaces.vllm_plugin.takeover import Takeover

Kind = list[Takeover]  # layers that run the same kernels and the same stock ops
Sizes = dict[str, list[int]]  # by EAGER or REPLAY
LATE = 0.6  # of the time that vLLM's API servers wait for the engine, which also has to load and to capture


def _name(kind: Kind) -> str:
    return layer_names([takeover.name for takeover in kind])


class Startup:
    def __init__(self, deployment: Deployment, peers: Peers, measures: bool, began: float) -> None:
        self.deployment, self.config, self.peers, self.measures = deployment, deployment.config, peers, measures
        self.speaks = get_tp_group().rank_in_group == 0
        self.kinds: list[Kind] = []
        self.compiled: dict[str, dict[str, Sizes]] = {}  # by the first layer of each kind
        self.is_checked = False
        self.began, self.seconds, self.device_bytes = began, 0.0, 0
        most = most_tokens(self.config)
        # One short of each power of two, these end in a partial block.
        self.eager_sizes = sorted({most, *(2**power - 1 for power in range(1, most.bit_length()))})
        self.first_sizes: Sizes = {}  # as they are at the profile. vLLM may yet change them

    def _warn(self, message: str) -> None:
        if self.speaks:
            logger.warning("pypto-moe: %s.", message)

    @contextlib.contextmanager
    def _on_trial(self, kind: Kind) -> Iterator[None]:
        """A kind that proves unfit stays stock, or is refused if it is model code. Balancing forgets these tokens."""
        counts = [(counter, counter.clone()) for takeover in kind for counter in takeover.layer.load_counters()]
        try:
            yield
        except Unfit as reason:
            if kind[0].model_code:
                raise model_code.refusal(_name(kind), reason) from None
            self._warn(f"{_name(kind)} will run the stock ops: {reason}")
            for takeover in kind:
                takeover.decline(str(reason).partition("\n")[0])
            self.kinds = [other for other in self.kinds if other is not kind]
        with torch.inference_mode():
            for counter, before in counts:
                counter.copy_(before)

    def _agree_on_kinds(self) -> None:
        takeovers = self.deployment.takeovers
        by_rank = self.peers.gather({each.name: (each.depth, stored_timings.digest(each.kind)) for each in takeovers})
        kinds: dict[tuple[str, ...], Kind] = {}
        for takeover in takeovers:
            plans = [rank.get(takeover.name, (None, "")) for rank in by_rank]
            if all(depth == takeover.depth for depth, _ in plans):
                kinds.setdefault(tuple(kind for _, kind in plans), []).append(takeover)
            elif takeover.model_code:
                raise model_code.refusal(_name([takeover]), "another rank does not fuse it in the same way")
            else:
                takeover.decline("another rank cannot give it the same ops")
        self.kinds = list(kinds.values())

    @contextlib.contextmanager
    def _counted(self) -> Iterator[None]:
        began, before = time.monotonic(), npu.bytes_outside_torch()
        yield
        self.seconds += time.monotonic() - began
        self.device_bytes += max(npu.bytes_outside_torch() - before, 0)

    def cost(self) -> str:
        mebibytes = self.device_bytes / 2**20
        cost = f"  This took {self.seconds:.0f} s of start-up, and {mebibytes:,.0f} MiB of the NPU for kernels."
        copied = self.deployment.copied_bytes()
        return f"{cost} The widened copies take {copied / 2**20:,.1f} MiB more." if copied else cost

    def _announce(self, step: str, kind: Kind) -> None:
        waited, patience = time.monotonic() - self.began, envs.VLLM_ENGINE_READY_TIMEOUT_S
        if self.speaks:
            logger.info("pypto-moe is %s %s, %.0f s after the load began", step, _name(kind), waited)
        if waited > LATE * patience:
            self._warn(f"start-up is nearing VLLM_ENGINE_READY_TIMEOUT_S={patience}. Raise it, or capture fewer sizes")

    def _sizes(self) -> Sizes:
        return {REPLAY: device_limits.captured_sizes(self.config), EAGER: self.eager_sizes}

    def _stored(self, kind: Kind, sizes: Sizes | None) -> tuple[Timings | None, dict[str, Any], Path]:
        """The timings that any rank has kept, this rank's stamp, and its file."""
        stamp = stored_timings.stamp(self.deployment.settings(), kind[0].kind, self.first_sizes)
        path = stored_timings.path_for(self.peers.gather(stored_timings.digest(stamp)))
        found = stored_timings.load(path, sizes, (STOCK, *kind[0].ways))
        return next(filter(None, self.peers.gather(found)), None), stamp, path

    def _needed(self, kind: Kind, sizes: Sizes | None) -> dict[str, Sizes]:
        """For each way, the sizes at which it may serve. With stored timings, those are the ones where it has won.

        `sizes` is None before vLLM has settled them. Stored timings then tell what it settled on last time.
        """
        if not self.measures:
            return {kind[0].ways[0]: self._sizes()}
        if stored := self._stored(kind, sizes)[0]:
            return self._won(kind, choices.eligible(stored, kind[0].ways, kind[0].token_range))
        return dict.fromkeys(kind[0].ways, self._sizes())

    def _won(self, kind: Kind, timings: Timings) -> dict[str, Sizes]:
        won = {way: choices.sizes_of(way, timings) for way in kind[0].ways}
        for sizes in won.values():
            # The longest of the ranks' batches decides for all, and eager batches are not padded to it.
            if sizes[EAGER] and kind[0].exchange.gathered_ranks > 1:
                sizes[EAGER] = sorted({1, *sizes[EAGER]})
        return won

    def _hold_copies(self, kind: Kind, needed: dict[str, Sizes]) -> None:
        """Make the widened copies if any size needs them, and otherwise free them."""

        def hold() -> None:
            for takeover in kind:
                takeover.hold_copy(any(needed[WIDENED].values()))

        if WIDENED in needed:
            self.peers.attempt(hold, "widening the shared expert", exchanges=False)

    def _compile(self, kind: Kind, needed: dict[str, Sizes]) -> int:
        """Returns the most bytes that our launches take from torch."""

        @torch.inference_mode()
        def call(way: str, how: str, tokens: int) -> int:
            with kind[0].batch(tokens), schedules.as_captured(how == REPLAY):
                calls = (functools.partial(op, *inputs) for op, inputs in kind[0].launches(way, tokens))
                return max(map(npu.peak_bytes, calls))

        self._hold_copies(kind, needed)
        peaks = [0]
        for way, sizes in needed.items():
            for how in (how for how in sizes if sizes[how]):
                self._announce(f"compiling {how} kernels for", kind)
                for tokens in sizes[how]:
                    peaks += self.peers.attempt(functools.partial(call, way, how, tokens), "compiling", exchanges=False)
        return max(peaks)

    def _compare(self, kind: Kind, needed: dict[str, Sizes], how: str) -> None:
        for way in (way for way in needed if needed[way][how]):
            self._announce(f"checking {how} results of", kind)
            with schedules.as_captured(how == REPLAY):
                self_check.require_match(kind[0], way, needed[way][how], self.peers)
                if how == REPLAY:
                    self_check.require_replay(kind[0], way, needed[way][how], self.peers)

    def check(self) -> int:
        """Compile all variants and prove the eager ones. Returns the bytes that vLLM's profile cannot see them need.

        What PyPTO has taken from the device by then, the profile does see. It runs on the stock ops.
        """
        self.is_checked, self.first_sizes, peak = True, self._sizes(), 0
        self._agree_on_kinds()
        for kind in self.kinds:
            with self._counted(), self._on_trial(kind):
                needed = self.compiled[kind[0].name] = self._needed(kind, None)
                borrowed = self._compile(kind, needed)
                self._compare(kind, needed, EAGER)
                peak = max(peak, borrowed)
        for takeover in self.deployment.takeovers:
            takeover.serve(Choices(STOCK))
        return peak * (2 if self._sizes()[REPLAY] else 1)  # graphs have a memory pool of their own

    def _timings(self, kind: Kind) -> Timings:
        """Those of the ways that may serve."""
        sizes = self._sizes()
        stored, stamp, path = self._stored(kind, sizes)
        if not stored:
            self._announce("timing", kind)
        timings = stored or {
            how: {tokens: timing.time_ways(kind, tokens, how == REPLAY, self.peers) for tokens in sizes[how]}
            for how in sizes
        }
        if stored_timings.load(path, sizes, (STOCK, *kind[0].ways)) != timings:
            stored_timings.save(path, stamp, timings)
        eligible = choices.eligible(timings, kind[0].ways, kind[0].token_range)
        if self.speaks:
            source = f"{'read from' if stored else 'measured, and kept in'} {path}"
            table = choices.table(timings, eligible)
            logger.info("pypto-moe: microseconds for each of %s, %s\n%s", _name(kind), source, table)
        return eligible

    def _stock_modes(self) -> dict[str, str]:
        if not self.kinds:
            return {}
        chip = targets.target_chip(self.kinds[0][0].example(1))
        return device_limits.stock_modes(self.config, sum(map(len, self.kinds)), chip)

    def choose(self) -> None:
        """Prove the captured launches, and settle each batch's way. vLLM's graph mode and sizes are final by now."""
        if not self.is_checked:  # vLLM does not always profile
            self.check()
        stock_modes = self._stock_modes()
        for reason in stock_modes.values():
            self._warn(reason)
        for kind in self.kinds:
            with self._counted(), self._on_trial(kind):
                needed = self._needed(kind, self._sizes())
                if needed != self.compiled.get(kind[0].name):  # vLLM has changed its sizes since the profile
                    self._compile(kind, needed)
                self._compare(kind, needed, REPLAY)
                timings = self._timings(kind) if self.measures else None
                if timings:
                    self._hold_copies(kind, self._won(kind, timings))
                choose = Choices(kind[0].ways[0], stock_modes, timings)
                for takeover in kind:
                    takeover.serve(choose, [*stock_modes.values(), *choices.notes(timings or {})])
                    if timings and not choices.ever_wins(timings):
                        takeover.decline("the stock ops were as fast or faster at every size")
