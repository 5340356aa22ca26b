"""A correction: the cost model ignores valid shapes, and so charges a fixed schedule's unused places in full."""

from pypto_moe.interfaces.cpu.results import Profile, Task
from pypto_moe.kernels.chips import Chip
from pypto_moe.kernels.tiling.classes import PlacesTiling

SHORTEST_TASK_US = 2  # no task on a real chip has taken much less


def _replayed(tasks: list[Task], lengths: list[int]) -> list[Task]:
    """With these lengths. Each task keeps its core, its turn there, and its delay after the tasks that it awaits."""
    replayed: list[Task] = []
    last_on: dict[tuple[str, int], int] = {}
    for number, (task, length) in enumerate(zip(tasks, lengths, strict=True)):
        earlier_batches = (other for other in range(number) if tasks[other].batch < task.batch)
        awaited = [*task.waits_for, *earlier_batches]
        if (core := (task.core_type, task.core)) in last_on:
            awaited.append(last_on[core])
        before, now = (max((run[other].end for other in awaited), default=0) for run in (tasks, replayed))
        start = task.start + now - before
        replayed.append(task._replace(start=start, end=start + length))
        last_on[core] = number
    return replayed


def left_out(profile: Profile, tiling: PlacesTiling, used: int, chip: Chip) -> Profile:
    """The profile with each cube task of the routed experts scaled by the share of its places that is used."""
    trips = sorted({(task.batch, task.trip) for task in profile.tasks if task.core_type == "AIC"})[-tiling.trips :]
    used_share = {trip: len(range(number, used, tiling.trips)) / tiling.group for number, trip in enumerate(trips)}
    shares = [used_share.get((t.batch, t.trip), 1) if t.core_type == "AIC" else 1 for t in profile.tasks]
    if min(shares) == 1:
        return profile
    pairs = list(zip(profile.tasks, shares, strict=True))
    least = SHORTEST_TASK_US * chip.cycles_per_us
    tasks = _replayed(profile.tasks, [max(round((task.end - task.start) * share), least) for task, share in pairs])
    spared = max(task.end for task in profile.tasks) - max(task.end for task in tasks)
    if spared <= 0:
        return profile
    moved = profile.bytes_moved - round(sum(task.bytes_moved * (1 - share) for task, share in pairs))
    return profile._replace(cycles=profile.cycles - spared, tasks=tasks, bytes_moved=moved, spared_cycles=spared)
