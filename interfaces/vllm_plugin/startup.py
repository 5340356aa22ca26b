"""What our ops must pass on the user's own chip before they serve. Every rank takes the same steps."""

import contextlib
import functools
from collections.abc import Iterator

import torch
from vllm.distributed import get_tp_group

from pypto_moe.interfaces.runtime import dispatch, npu
from pypto_moe.interfaces.runtime.log import logger
from pypto_moe.interfaces.runtime.npu import schedules
from pypto_moe.interfaces.serving import choices, self_check, stored_timings, timing
from pypto_moe.interfaces.serving.choices import EAGER, REPLAY, Choices, Timings
from pypto_moe.interfaces.serving.peers import Peers
from pypto_moe.interfaces.serving.summary import layer_names
from pypto_moe.interfaces.serving.trial import STOCK, Unfit
from pypto_moe.interfaces.vllm_plugin import device_limits
from pypto_moe.interfaces.vllm_plugin.deployment import Deployment
from pypto_moe.interfaces.vllm_plugin.takeover import Takeover

Kind = list[Takeover]  # layers that run the same kernels and the same stock ops


def _name(kind: Kind) -> str:
    return layer_names([takeover.name for takeover in kind])


class Startup:
    def __init__(self, deployment: Deployment, peers: Peers, measures: bool) -> None:
        self.deployment, self.config, self.peers, self.measures = deployment, deployment.config, peers, measures
        self.speaks = get_tp_group().rank_in_group == 0
        self.kinds: list[Kind] = []
        self.is_checked = False
        most = self.config.scheduler_config.max_num_batched_tokens
        # One short of each power of two, these end in a partial block.
        self.eager_sizes = sorted({most, *(2**power - 1 for power in range(1, most.bit_length()))})

    def _warn(self, message: str) -> None:
        if self.speaks:
            logger.warning("pypto-moe: %s.", message)

    @contextlib.contextmanager
    def _on_trial(self, kind: Kind) -> Iterator[None]:
        """The kind stays stock if it proves unfit. Expert balancing forgets the trial's tokens."""
        counts = [(counter, counter.clone()) for takeover in kind for counter in takeover.layer.load_counters()]
        try:
            yield
        except Unfit as reason:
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
            else:
                takeover.decline("another rank cannot give it the same ops")
        self.kinds = list(kinds.values())

    def _ways(self, kind: Kind) -> tuple[str, ...]:
        return kind[0].ways if self.measures else kind[0].ways[:1]

    def _compile(self, kind: Kind, captured: list[int]) -> int:
        """Compile each way that may serve. Returns the most bytes that our launches take from torch."""
        peaks = []
        for way in self._ways(kind):
            warm_up = functools.partial(npu.peak_bytes, functools.partial(kind[0].warm_up, way, captured))
            peaks += self.peers.attempt(warm_up, "compiling", exchanges=False)
        return max(peaks)

    def _compare(self, kind: Kind, sizes: list[int], captured: bool) -> None:
        with schedules.as_captured(captured):
            for way in self._ways(kind):
                self_check.require_match(kind[0], way, sizes, self.peers)

    def check(self) -> int:
        """Compile all variants and prove the eager ones. Returns the bytes that vLLM's profile cannot see them need.

        What PyPTO has taken from the device by then, the profile does see. It runs on the stock ops.
        """
        self.is_checked = True
        self._agree_on_kinds()
        captured, peak = device_limits.captured_sizes(self.config), 0
        for kind in self.kinds:
            with self._on_trial(kind):
                needed = self._compile(kind, captured)
                self._compare(kind, self.eager_sizes, captured=False)
                peak = max(peak, needed)
        for takeover in self.deployment.takeovers:
            takeover.serve(Choices(STOCK))
        return peak * (2 if captured else 1)  # graphs have a memory pool of their own

    def _timings(self, kind: Kind, captured: list[int]) -> Timings:
        sizes = {REPLAY: captured, EAGER: self.eager_sizes}
        stamp = stored_timings.stamp(self.deployment.settings(), kind[0].kind, sizes)
        path = stored_timings.path_for(self.peers.gather(stored_timings.digest(stamp)))
        found = stored_timings.load(path, sizes, (STOCK, *kind[0].ways))
        stored = next(filter(None, self.peers.gather(found)), None)
        timings = stored or {
            how: {tokens: timing.time_ways(kind, tokens, how == REPLAY, self.peers) for tokens in sizes[how]}
            for how in sizes
        }
        if found != timings:
            stored_timings.save(path, stamp, timings)
        if self.speaks:
            source = f"{'read from' if stored else 'measured, and kept in'} {path}"
            logger.info("pypto-moe: microseconds for each of %s, %s\n%s", _name(kind), source, choices.table(timings))
        return timings

    def _stock_modes(self) -> dict[str, str]:
        if not self.kinds:
            return {}
        chip = dispatch.target_chip(self.kinds[0][0].example(1))
        return device_limits.stock_modes(self.config, sum(map(len, self.kinds)), chip)

    def choose(self) -> None:
        """Prove the captured launches, and settle each batch's way. vLLM's graph mode and sizes are final by now."""
        if not self.is_checked:  # vLLM does not always profile
            self.check()
        captured, stock_modes = device_limits.captured_sizes(self.config), self._stock_modes()
        for reason in stock_modes.values():
            self._warn(reason)
        for kind in self.kinds:
            with self._on_trial(kind):
                if captured:
                    self._compile(kind, captured)  # vLLM may have rounded them since the profile
                    self._compare(kind, captured, captured=True)
                timings = self._timings(kind, captured) if self.measures else None
                choose = Choices(kind[0].ways[0], stock_modes, timings)
                for takeover in kind:
                    takeover.serve(choose, [*stock_modes.values(), *choices.notes(timings or {})])
                    if timings and not choices.ever_wins(timings):
                        takeover.decline("the stock ops were as fast or faster at every size")
