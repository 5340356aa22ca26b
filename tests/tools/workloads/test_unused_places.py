"""The correction for unused places, on schedules small enough to work out by hand."""

from types import SimpleNamespace

from pypto_moe.interfaces.cpu.results import Profile, Task
from pypto_moe.kernels.chips import ASCEND_910
from pypto_moe.tools.workloads.unused_places import left_out

LEAST = 3600  # 2 us on a 910


def task(core_type, core, start, end, batch=0, trip=0, waits_for=()):
    return Task(core_type, core, 0, start, end, frozenset(), batch, trip, waits_for, 1000)


def corrected(tasks, trips, group, used):
    profile = Profile(max(each.end for each in tasks) + 500, tasks, 1000 * len(tasks), 0, trips, False)
    return profile, left_out(profile, SimpleNamespace(trips=trips, group=group), used, ASCEND_910)


def layer(second_core):
    """A gate, two trips of experts, and a sum that starts 100 cycles after the last of them."""
    start = 30_000 if second_core == 0 else 10_000
    return [
        task("AIC", 0, 0, 10_000),
        task("AIC", 0, 10_000, 30_000, batch=1, trip=0),
        task("AIC", second_core, start, start + 20_000, batch=1, trip=1),
        task("AIV", 0, start + 20_100, start + 25_100, batch=2),
    ]


def test_nothing_changes_if_every_place_is_used():
    before, after = corrected(layer(0), trips=2, group=1, used=2)
    assert after == before


def test_an_unused_place_still_takes_the_shortest_time():
    before, after = corrected(layer(0), trips=2, group=1, used=1)
    assert [each.end - each.start for each in after.tasks] == [10_000, 20_000, LEAST, 5000]
    assert after.tasks[3].start == after.tasks[2].end + 100
    assert after.spared_cycles == before.cycles - after.cycles == 20_000 - LEAST
    assert after.bytes_moved == before.bytes_moved - 1000


def test_a_trip_is_charged_for_the_share_of_its_places_that_is_used():
    _, after = corrected(layer(0), trips=2, group=4, used=5)  # places 0, 2 and 4, and places 1 and 3
    assert [each.end - each.start for each in after.tasks[1:3]] == [15_000, 10_000]


def test_an_unused_place_beside_a_used_one_spares_nothing():
    before, after = corrected(layer(1), trips=2, group=1, used=1)
    assert after == before


def test_a_vector_task_keeps_its_length_and_follows_what_it_awaits():
    tasks = [task("AIC", 0, 0, 20_000), task("AIV", 0, 20_050, 28_050, waits_for=(0,))]
    _, after = corrected(tasks, trips=1, group=2, used=1)
    assert [(each.start, each.end) for each in after.tasks] == [(0, 10_000), (10_050, 18_050)]
