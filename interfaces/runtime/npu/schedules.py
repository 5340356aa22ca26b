"""Which launches get a kept schedule.

A schedule lists a launch's tasks in order. The NPU's control CPU can work it out during each launch, or PyPTO can build
it once for an exact shape and keep it. That stalls the host, and takes device memory that is never freed. So only the
token counts that are announced for graph capture get one, up to a limit.
"""

import contextlib
from collections.abc import Hashable, Iterator
from contextvars import ContextVar

from pypto_moe.interfaces.runtime.launch import Launch

KEPT_BYTES = 750_000  # of device memory, for each
MAX_KEPT = 80  # for each op of a layer, so that the four decode ops together take 240 MB
MAX_KEPT_TOKENS = 512  # a schedule grows with the number of blocks

_keeping: ContextVar[bool | None] = ContextVar("keeping", default=None)
_kept: dict[Hashable, set[int]] = {}


@contextlib.contextmanager
def keeping(wanted: bool = True) -> Iterator[None]:
    """This thread's launches get a kept schedule, which later ones of their shapes share. With False, they use none."""
    token = _keeping.set(wanted)
    try:
        yield
    finally:
        _keeping.reset(token)


def is_kept(launch: Launch) -> bool:
    num_tokens, wanted = launch.first.shape[0], _keeping.get()
    if (
        "keeps_schedule" not in launch.options
        or launch.problem is None
        or num_tokens > MAX_KEPT_TOKENS
        or wanted is False
    ):
        return False
    layer = launch.kernel, launch.problem[2:], *launch.options.values(), *[t.dtype for t in launch.arguments()]
    counts = _kept.setdefault(layer, set())
    if wanted and len(counts) < MAX_KEPT:
        counts.add(num_tokens)
    return num_tokens in counts
