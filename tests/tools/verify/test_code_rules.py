"""Each rule catches a real kernel that PyPTO miscompiles, with no emulator."""

from dataclasses import replace

import pytest
import torch

from pypto_moe.interfaces.cpu import host
from pypto_moe.kernels import releases
from pypto_moe.kernels.catalog import WEIGHT
from pypto_moe.kernels.chips import ASCEND_910, ASCEND_950
from pypto_moe.kernels.releases import Release
from pypto_moe.tools.verify import code_rules
from pypto_moe.tools.workloads import MoeFusion
from support.cases import SMALL
from support.emulation import damaged, launch_of

ON_WHEEL = releases.installed() is Release.WHEEL
ON_9_1 = releases.installed() is Release.CANN_9_1
ones, INT32 = torch.ones, torch.int32


def dividing(rows, columns, reduced, divided):
    return launch_of(
        "divides_by_a_column", ones(rows, columns), ones(rows, columns), reduced_rows=reduced, divided_rows=divided
    )


GATHERING = ones(64, 5120).bfloat16(), ones(2, 8, dtype=INT32), ones(2, 8, 1), ones(2, 8, 5120)
BREAKERS = [  # the rule, a launch that breaks it, and whether it does so with this PyPTO
    ("bound_addresses", launch_of("gathers_by_part_of_an_index", ones(32, 64), ones(1, 16), ones(1, 16, 64)), ON_WHEEL),
    ("own_scatter_targets", launch_of("scatters_into_equal_tiles", ones(16, 8, dtype=INT32), ones(1, 64)), not ON_9_1),
    ("free_flags", launch_of("weights_what_it_gathers", *GATHERING), ON_WHEEL),
    (
        "free_flags",
        launch_of("scatters_many_tiles", ones(2048, 9), ones(2048, 4, dtype=INT32), ones(2048, 9)),
        ON_WHEEL,
    ),
    ("whole_broadcasts", dividing(16, 64, 16, 8), True),
    ("kept_broadcasts", dividing(4, 16, 4, 4), True),
    ("single_layout", launch_of("sums_one_column", ones(7, 16), ones(7, 1, dtype=INT32), ones(7, 1)), ON_WHEEL),
    ("nonzero_masks", launch_of("divides_two_columns", ones(5, 64), ones(5, 1)), True),
    ("own_reads", launch_of("picks_rows_by_value", ones(8, 64), ones(1, 8), ones(3, 64)), ON_WHEEL),
    ("burst_counts", launch_of("copies_a_tall_tile", ones(4096, 2), ones(4096, 2)), True),
    ("padded_gathers", launch_of("gathers_one_column", ones(37, 1), ones(16, 1, dtype=INT32), ones(16, 1)), ON_WHEEL),
    (
        "room_for_loads",
        launch_of("multiplies_a_block", ones(5, 64), ones(64, 64), ones(5, 64), roles={"w": WEIGHT}),
        True,
    ),
]


def broken(program, launch):
    return {text.partition(":")[0] for text in code_rules.violations(program, launch)}


def test_every_rule_has_a_breaker():
    assert {rule for rule, *_ in BREAKERS} | {"last_uses"} == set(code_rules.RULES)


@pytest.mark.parametrize(("rule", "launch", "breaks"), BREAKERS, ids=lambda value: getattr(value, "kernel", ""))
def test_rule_catches_its_fault(rule, launch, breaks):
    assert broken(host.generate(launch), launch) == ({rule} if breaks else set())


@pytest.mark.parametrize("chip", [ASCEND_910, ASCEND_950])
def test_sound_code_passes_until_a_flag_is_set_twice(chip):
    launch = dividing(8, 64, 8, 8)
    program = host.generate(launch, chip)
    assert broken(program, launch) == set()
    assert broken(damaged(program, r"set_flag.*", r"\g<0>\n\g<0>"), launch) == {"free_flags"}


def test_wrong_last_use_marks_count_only_with_tile_fusion():
    (launch,) = MoeFusion(SMALL, 19).launches(ASCEND_950)
    program = host.generate(launch, ASCEND_950)
    assert broken(program, launch) == set() and program.has_twins != ON_WHEEL
    assert broken(replace(program, has_twins=True), launch) == ({"last_uses"} if ON_WHEEL else set())
