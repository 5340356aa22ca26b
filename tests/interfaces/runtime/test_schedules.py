"""Which launches make PyPTO build and keep a schedule, and with which runtime options they run."""

import random

import pytest
import torch

import pypto_moe
from pypto_moe.interfaces.cpu import host
from pypto_moe.interfaces.cpu.emulator import program
from pypto_moe.interfaces.runtime import tilings
from pypto_moe.interfaces.runtime.npu import schedules
from pypto_moe.kernels import releases
from pypto_moe.kernels.catalog import OUTPUT
from pypto_moe.kernels.chips import ASCEND_910, ASCEND_950
from pypto_moe.kernels.tiling.problem import MAX_TOKENS
from pypto_moe.kernels.tiling.table import Entry, Scheduling, table_text
from pypto_moe.tools.workloads import WORKLOADS, FusedExperts, MoeFusion
from support.cases import DECODE, SMALL
from support.launcher import reads_values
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
@pytest.mark.parametrize("kind", [*DECODE, FusedExperts])
def test_eager_calls_of_any_length_share_two_variants_and_build_no_schedule(launches, kind):
    layer = layer_of(kind)
    for count in any_lengths():
        serve(layer, [count])
        launches.clear()
    assert launches.schedules == 0 and len(launches.compiled) == (4 if kind is FusedExperts else 2)  # it has 2 kernels


@pytest.mark.usefixtures("each_version")
@pytest.mark.parametrize("is_named", [False, True])
def test_a_capture_keeps_its_schedule_and_its_own_tiling(launches, torch_npu, is_named):
    layer, sizes = layer_of(MoeFusion), [*CAPTURED, 1024]
    if is_named:
        pypto_moe.warmup(layer, EXAMPLE, tokens=sizes)
    launches.clear()
    warm = len(launches.compiled)
    for count in sizes:
        with torch_npu.capturing():
            serve(layer, [count])
        assert launches[-1].is_kept and launches[-1].kernel.kwargs["tiling"] == on_cpu(count).tiling
    tilings = {on_cpu(count).tiling for count in sizes}  # ranges with the same tiling share a variant
    assert launches.schedules == len(sizes) and len(launches.compiled) == (warm if is_named else len(tilings))


def on_cpu(count):
    return MoeFusion(SMALL, count).launches()[0]


@pytest.mark.usefixtures("each_version")
def test_five_captured_sizes_and_all_eager_ones_take_six_variants(launches, torch_npu):
    layer, sizes = layer_of(MoeFusion), [4, 8, 16, 32, 64]
    pypto_moe.warmup(layer, EXAMPLE, max_tokens=8192, tokens=sizes)
    assert len(launches.compiled) == 6
    serve(layer, [*range(1, 600), 8192])
    with torch_npu.capturing():
        serve(layer, sizes)
    assert len(launches.compiled) == 6


@pytest.mark.parametrize("kind", WORKLOADS.values())
def test_the_generated_code_stops_the_cache_where_the_launchers_books_say(kind):
    launches = kind(changed(SMALL, experts=8), 7).launches()
    eager = [launch.with_options(keeps_schedule=False) for launch in launches if "keeps_schedule" in launch.options]
    for launch in launches + eager:
        code = host.generate(launch)
        stops = bool(program.READS_A_VALUE.search(code.control_flow + "".join(x.source for x in code.leaves.values())))
        if releases.installed() < releases.Release.CANN_9_2:  # later ones do not mark it
            assert stops == ("RUNTIME_FUNCKEY_CACHESTOP" in code.control_flow)
        assert stops == reads_values(launch.kernel.name, launch.options), launch.kernel


@pytest.mark.parametrize("kind", DECODE)
def test_the_value_that_a_loop_bound_reads_changes_no_result(kind):
    workload, results = kind(SMALL, 19), []
    for value in (-(2**31), 2**31 - 1, None):

        def run(launch, value=value):
            filled = launch.with_tensors(dummy_value=torch.full_like(launch.tensors["dummy_value"], value or 0))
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
    with schedules.as_captured():
        workload.call(workload.arguments())
    assert launches[-1].options.items() >= {"device_sched_mode": 3, "stitch_function_max_num": 24}.items()


@pytest.mark.usefixtures("each_version")
@pytest.mark.parametrize("chip", [ASCEND_910, ASCEND_950], ids=str)
@pytest.mark.parametrize("early_mode", [None, 1])
def test_the_launch_options_reach_only_a_pypto_and_a_chip_that_take_them(launches, torch_npu, chip, early_mode):
    torch_npu.npu.get_soc_version = lambda: 260 if chip == ASCEND_950 else 220
    workload = MoeFusion(SMALL, 7)
    (tuned,) = workload.launches(chip)
    scheduling = Scheduling(launch_early_mode=early_mode, launch_sched_aicpu_num=2)
    with tilings.on_trial(chip, tuned.problem, tuned.tiling, scheduling), torch_npu.capturing():
        workload.call(workload.arguments())
    found = [launches[-1].options.get(name) for name in ("launch_early_mode", "launch_sched_aicpu_num")]
    is_wheel = releases.installed() is releases.Release.WHEEL
    assert found == ([None, None] if is_wheel else [2 if chip == ASCEND_950 else early_mode, 2])


@pytest.mark.usefixtures("cann_9")
def test_mixed_tasks_are_an_option_of_the_passes(launches, torch_npu):
    torch_npu.npu.get_soc_version = lambda: 260
    (tuned,) = (workload := MoeFusion(SMALL, 7)).launches(ASCEND_950)
    with (
        tilings.on_trial(ASCEND_950, tuned.problem, tuned.tiling, Scheduling(auto_mix_partition=1)),
        torch_npu.capturing(),
    ):
        workload.call(workload.arguments())
    assert (
        launches[-1].kernel._pass_options["auto_mix_partition"] == 1
        and "auto_mix_partition" not in launches[-1].options
    )
