import json
from importlib import metadata

from matplotlib.image import imread

from pypto_moe.tools.bench import upstream
from pypto_moe.tools.common import options


def test_json_report_and_plot(command, tmp_path):
    files = "--report", tmp_path / "report.json", "--plot", tmp_path / "plot.png"
    rows = json.loads(command("bench", "--op", "select_experts", "--tokens", "1,16", "--json", "--host", *files).out)
    assert [(row["op"], row["tokens"], row["source"]) for row in rows] == [
        ("select_experts", tokens, "cost_model") for tokens in (1, 16)
    ]
    assert rows[1]["upstream_cycles"] == upstream.CYCLES["select_experts"][3]
    assert rows[1]["compulsory_bytes"] == 16 * 160 * 4 + 160 * 2 + 16 * 8 * 8 <= rows[1]["bytes_moved"]
    assert all(row["floor_cycles"] < row["attainable_cycles"] <= row["cycles"] and "host_us" in row for row in rows)
    assert [row["us"] for row in rows] == [round(row["cycles"] / 1800, 2) for row in rows]  # 1.8 GHz
    assert all(0 < row["span_cycles"] < row["cycles"] and row["variant_bytes"] == 200e6 for row in rows)
    assert [(row["trips_built"], row["reads_on_control_cpu"]) for row in rows] == [(0, False)] * 2
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["format"], report["results"], report["versions"]["pypto"]) == (1, rows, metadata.version("pypto"))
    assert imread(tmp_path / "plot.png").std() > 0


def test_table_and_swimlane(command, small, tmp_path):
    done = command("bench", *small, "--trace", tmp_path / "lanes.png")
    assert done.status == 0 and all(word in done.out for word in ("not device time", "unfused", "floor", "span"))
    assert "in microseconds" in done.out and "as separate launches" in done.out
    events = json.loads((tmp_path / "lanes.perfetto.json").read_text())["traceEvents"]
    assert {event["pid"] for event in events if event.get("dur")} == {1, 2}  # cube and vector cores
    stages = {event["name"].partition(". ")[2] for event in events if event.get("dur")}
    assert stages >= {"quantise", "matmul", "activation", "top-k or sort"}
    assert imread(tmp_path / "lanes.png").std() > 0


def test_every_launch_counts(command, small):
    (row,) = json.loads(command("bench", *small, "--op", "fused_experts", "--ep", 4, "--tokens", 5, "--json").out)
    assert row["launches"] == 2 and row["options"] == "--tp 1 --ep 4 --quant w8a8"
    assert row["trips_built"] > 5 and row["reads_on_control_cpu"] and row["variant_bytes"] == 400e6


def test_repacked_weights_are_named(command):
    done = command("bench", "--op", "grouped_matmul_finalize_routing", "--model", "k=32,n=64,e=2", "--quant", "w4a8")
    assert done.status == 0 and "repack_int4" in done.out


def test_a_widened_expert_is_the_w8a8_one_that_its_rival_gets():
    ours = options.workload("moe_fusion", "k=64,n=64,e=8", 3, 1, quant="widened")
    wide, narrow = ours.arguments(), ours.for_stock().arguments()
    assert wide["w2_scale"] is None and wide["w2"].equal((narrow["w2"] * narrow["w2_scale"].float()).bfloat16())
