"""Which launches make PyPTO build and keep a schedule, and with which runtime options they run."""

import random

import pytest
import torch

import pypto_moe
from pypto_moe.interfaces.cpu import host
from pypto_moe.interfaces.runtime import tilings
from pypto_moe.interfaces.runtime.npu import schedules
from pypto_moe.kernels.catalog import OUTPUT
from pypto_moe.kernels.chips import ASCEND_910
from pypto_moe.kernels.tiling.problem import MAX_TOKENS
from pypto_moe.kernels.tiling.table import Entry, Scheduling, table_text
from pypto_moe.tools.workloads import WORKLOADS, FusedExperts, MoeFusion
from support.cases import DECODE, SMALL
from support.launcher import SCHEDULE_MB, reads_values
from support.models import changed

CAPTURED = [1, 2, 4, 6, 10, 12, 14, *range(8, 257, 8), *range(272, 513, 16)]  # as vLLM-Ascend does
PER_TOKEN = ("hidden_states", "router_logits", "topk_weights", "topk_ids")
EXAMPLE = torch.empty(0, SMALL.hidden, dtype=torch.bfloat16)


def layer_of(*kinds):
    """Calls each op on as many tokens as it is given."""
    calls = [(workload := kind(SMALL, 1), workload.arguments()) for kind in kinds]

    def layer(x):
        for workload, arguments in calls:
            rows = {n: t.new_empty(len(x), t.shape[1]) for n, t in arguments.items() if n in PER_TOKEN}
            workload.call(arguments | rows)

    return layer


def serve(layer, counts):
    for count in counts:
        layer(torch.empty(count, 0))


def any_lengths():
    return [*range(1, 600), *random.Random(0).sample(range(600, MAX_TOKENS), 100), MAX_TOKENS]


@pytest.mark.usefixtures("each_version")
@pytest.mark.parametrize("named", [None, CAPTURED, range(1, 700)], ids=["cold", "vllm", "all"])
def test_no_length_builds_a_schedule_and_memory_is_bounded(launches, named):
    layer = layer_of(*DECODE, FusedExperts)
    if named:
        pypto_moe.warmup(layer, EXAMPLE, tokens=named)
    built, compiled = launches.schedules, len(launches.compiled)
    for count in any_lengths():
        serve(layer, [count])
        launches.clear()
    assert launches.schedules == built and built * SCHEDULE_MB < 256
    assert not named or len(launches.compiled) == compiled


@pytest.mark.usefixtures("each_version")
def test_sizes_named_for_capture_keep_their_schedules(launches):
    layer = layer_of(*DECODE)
    pypto_moe.warmup(layer, EXAMPLE, tokens=[*CAPTURED, 8192])
    launches.clear()
    serve(layer, CAPTURED)
    assert all(launch.is_kept for launch in launches) and launches.schedules == len(DECODE) * len(CAPTURED)


@pytest.mark.usefixtures("each_version")
def test_a_kept_size_does_not_stand_for_its_range_in_a_later_warmup(launches):
    layer = layer_of(MoeFusion)
    pypto_moe.warmup(layer, EXAMPLE, max_tokens=4, tokens=[32])
    pypto_moe.warmup(layer, EXAMPLE, max_tokens=32)
    compiled = len(launches.compiled)
    serve(layer, range(1, 33))
    assert len(launches.compiled) == compiled


@pytest.mark.parametrize("kind", WORKLOADS.values())
def test_the_generated_code_stops_the_cache_where_the_launchers_books_say(kind):
    launches = kind(changed(SMALL, experts=8), 7).launches()
    kept = [launch.with_options(keeps_schedule=True) for launch in launches if "keeps_schedule" in launch.options]
    for launch in launches + kept:
        stops = "RUNTIME_FUNCKEY_CACHESTOP" in host.generate(launch).control_flow
        assert stops == reads_values(launch.kernel.name, launch.options), launch.kernel


@pytest.mark.parametrize("kind", DECODE)
def test_the_value_that_a_loop_bound_reads_changes_no_result(kind):
    workload, results = kind(SMALL, 19), []
    for value in (-(2**31), 2**31 - 1, None):

        def run(launch, value=value):
            filled = launch.with_tensors(any_int32=torch.full_like(launch.tensors["any_int32"], value or 0))
            host.interpret(filled.with_options(keeps_schedule=value is None))
            results.append(launch.having(OUTPUT))

        workload.call_through(workload.arguments(), run)
    torch.testing.assert_close(results[:2], [results[2]] * 2, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("op", "mode"), [("gate", None), ("select_experts", None), ("ffn_shared_expert_quant", 1), ("moe_fusion", 1)]
)
def test_the_scheduling_mode_is_that_of_pyptos_own_kernel(launches, op, mode):
    serve(layer_of(WORKLOADS[op]), [5])
    assert launches[0].options.get("device_sched_mode") == mode


@pytest.mark.usefixtures("each_version")
@pytest.mark.parametrize("kind", WORKLOADS.values())
def test_tuned_scheduling_reaches_the_launcher(launches, user_table, kind):
    workload = kind(SMALL, 7)
    tuned = workload.launches()[-1]
    entry = Entry(tuned.tiling, 9000, 0.0, "device", "0.2.1", Scheduling(3, 24))
    user_table.write_text(table_text({(ASCEND_910, tuned.problem): entry}))
    tilings.reload()
    with schedules.keeping():
        workload.call(workload.arguments())
    assert launches[-1].options.items() >= {"device_sched_mode": 3, "stitch_function_max_num": 24}.items()
