"""A device's clock, graphs and memory, which move only as a test says."""

import contextlib

POOL = 2**30  # what PyPTO 9.1 takes for itself at its first launch, outside torch
TOTAL = 64 * 2**30


class Clock:
    now = 0.0  # microseconds
    capturing = None

    @classmethod
    def spend(cls, us):
        """Captured work takes its time at each replay, and none now."""
        if cls.capturing:
            cls.capturing.us += us
        else:
            cls.now += us


class Event:
    def __init__(self, enable_timing=False):
        self.is_timed = enable_timing

    def record(self, stream=None):
        self.time = Clock.now

    def synchronize(self):
        synchronize()

    def elapsed_time(self, end):
        assert self.is_timed and end.is_timed
        return (end.time - self.time) / 1000


class Graph:
    alive = set()  # noqa: RUF012  a graph holds its Notify ids until it is reset
    us = 0.0

    def __init__(self):
        self.launches = []  # of ours, as functions

    def replay(self):
        assert self in Graph.alive
        for launch in self.launches:
            launch()
        Clock.spend(self.us)

    def reset(self):
        Graph.alive.discard(self)


def synchronize():
    if Clock.capturing:
        raise RuntimeError("a stream that is being captured cannot be synchronised")


def queue(launch):
    """A captured launch runs at each replay, and not now."""
    return Clock.capturing.launches.append(launch) if Clock.capturing else launch()


@contextlib.contextmanager
def capturing(graph):
    Graph.alive.add(graph)
    Clock.capturing = graph
    try:
        yield
    finally:
        Clock.capturing = None


class Memory:
    WEIGHTS = 2**33

    def __init__(self):
        self.outside_torch, self.peak = 0, self.WEIGHTS

    def borrow(self, size):
        self.peak = max(self.peak, self.WEIGHTS + size)

    def launch(self, workspace):
        self.outside_torch = POOL
        self.borrow(workspace)

    def functions(self):
        """Those of `torch.npu` and `torch.accelerator`."""
        stats = lambda *_: {"allocated_bytes.all.peak": self.peak, "allocated_bytes.all.current": self.WEIGHTS}  # noqa: E731
        free_and_total = lambda *_: (TOTAL - self.WEIGHTS - self.outside_torch, TOTAL)  # noqa: E731
        return {
            "get_memory_info": free_and_total,
            "max_memory_allocated": lambda *_: self.peak,
            "mem_get_info": free_and_total,
            "memory_allocated": lambda *_: self.WEIGHTS,
            "memory_reserved": lambda *_: self.WEIGHTS,
            "memory_stats": stats,
            "reset_peak_memory_stats": lambda *_: setattr(self, "peak", self.WEIGHTS),
        }


memory = Memory()
