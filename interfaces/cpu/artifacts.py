"""Reads the files that PyPTO leaves in a worker's folder."""

import csv
import ctypes
import json
import math
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pypto

from pypto_moe.interfaces.cpu import dialects
from pypto_moe.interfaces.cpu.emulator import program
from pypto_moe.interfaces.cpu.results import Access, Op, Operand, Profile, Task, Trace

TaskKey = tuple[int, int]  # its batch and its id

TENSOR_GRAPH, BLOCK_GRAPH = 0, 3  # a function's "graphtype" in program.json
DIALECT = dialects.installed()
TASK_BITS = 16  # of a task's id. Those above them number its loop trip
CONSTANT, OPERATION = 0, 2  # kinds of a dumped expression
CALL, MIN, MAX = 16, 17, 18  # the operations that are followed by their number of operands
TILE_MARK = " in tiles of "  # between an op's file and its vector tile, in a trace
DTYPES = {int(dtype): name.removeprefix("DT_") for name, dtype in pypto.DataType.__members__.items()}


def _find(folder: Path, pattern: str) -> Path:
    ctypes.CDLL(None).fflush(None)
    for path in folder.glob(f"output_*/{pattern}"):
        return path
    raise RuntimeError(f"PyPTO wrote no {pattern}")


def _logs(folder: Path) -> list[Path]:
    return sorted(folder.glob("debug/*/*.log"))


def clear(folder: Path) -> None:
    for path in [*folder.glob("output_*"), *folder.glob("run/*")]:
        shutil.rmtree(path)
    for path in _logs(folder):
        path.unlink()


def logged_errors(folder: Path) -> list[str]:
    ctypes.CDLL(None).fflush(None)
    lines = (line for log in _logs(folder) for line in log.read_text(errors="replace").splitlines())
    return [line[:500] for line in lines if line.startswith("[ERROR]")]


def output_bytes(folder: Path, index: int) -> bytes:
    return _find(folder, f"verify*/tensor_graph/tensor_graph~{index}~[0-9]*.data").read_bytes()


def generated_code(folder: Path) -> Path:
    return _find(folder, program.ENCODED).parent


def _rows(path: Path) -> list[dict[str, str]]:
    with path.open(newline="") as file:
        return [{DIALECT.columns.get(name, name): cell for name, cell in row.items()} for row in csv.DictReader(file)]


def checkpoint_failures(folder: Path, checkpoints: list[str]) -> list[str]:
    """The verifier never raises, and writes no row at all for a checkpoint that threw."""
    brief = _find(folder, f"verify*/{DIALECT.comparisons}")
    rows = _rows(brief)
    failures = [
        f"{row['passName']} {row['ioflag']}: {row['errorCount'].partition('/')[0]} values differ, "
        f"the worst by about {row['maxAbsDiff']}"
        for row in rows
        if row["verifyResult"] not in ("PASS", "EXCEPTION")
    ]
    counts = {name: sum(row["passName"].endswith(name) for row in rows) for name in checkpoints}
    failures += [
        f"{name}: {count} results compared" for name, count in counts.items() if count < max(1, *counts.values())
    ]
    exceptions = brief.with_name(DIALECT.exceptions).read_text(errors="replace").splitlines()
    return failures + [line for line in exceptions if line.startswith(DIALECT.exception_mark)]


def _functions(folder: Path, graph_type: int) -> list[dict[str, Any]]:
    graphs = json.loads(_find(folder, "program.json").read_text())
    return [function for function in graphs["functions"] if function["graphtype"] == graph_type]


def _compared(expression: list[Any]) -> Iterator[int]:
    """The number of operands of each min and max. The dump is in prefix order, as kinds and their values."""
    words = iter(expression)
    for kind, value in zip(words, words, strict=True):
        if kind == OPERATION and value in (CALL, MIN, MAX):
            count = next(words)
            yield 0 if value == CALL else count


def _ops(function: dict[str, Any]) -> Iterator[Op]:
    storage = {raw["rawmagic"]: raw for raw in function["rawtensors"]}
    operands = {}
    for tensor in function["tensors"]:
        raw = storage[tensor["rawtensor"]]
        valid_shape = tensor.get("dynvalidshape", ())
        is_partial = any(kind != CONSTANT for kind, *_ in valid_shape)
        most_compared = max((count for size in valid_shape for count in _compared(size)), default=0)
        operands[tensor["magic"]] = Operand(
            DTYPES[raw["datatype"]],
            tuple(tensor["shape"]),
            raw["format"] == 1,
            tensor["magic"],
            is_partial,
            most_compared,
        )
    for op in function["operations"]:
        file, _, tile = op.get("file", "").partition(TILE_MARK)
        yield Op(
            op["opcode"],
            tuple(operands[magic] for magic in op["ioperands"]),
            tuple(operands[magic] for magic in op["ooperands"]),
            {name.removeprefix("op_attr_"): value for name, value in op.get("op_attr", {}).items()},
            tuple(json.loads(tile or "[]")),
            f"{Path(file).name}:{op['line']}" if file else "",
        )


def instructions(folder: Path) -> list[Op]:
    return [op for function in _functions(folder, BLOCK_GRAPH) for op in _ops(function) if op.outputs]


def traced_ops(folder: Path) -> list[Op]:
    return [op for function in _functions(folder, TENSOR_GRAPH) for op in _ops(function)]


def trace(folder: Path, arguments: list[str]) -> Trace:
    functions = _functions(folder, TENSOR_GRAPH)
    names = {
        f"tensor_Incast_{raw['rawmagic']}.data": raw.get("symbol", "") for f in functions for raw in f["rawtensors"]
    }
    rows = _rows(_find(folder, f"verify*/{DIALECT.executed_ops}"))
    return Trace(traced_ops(folder), list(_accesses(rows, names)), arguments)


def _sizes(text: str) -> list[tuple[int, ...]]:
    return [tuple(sizes) for sizes in json.loads(f"[{text.replace(';', ',')}]")]


def _accesses(rows: list[dict[str, str]], names: dict[str, str]) -> Iterator[Access]:
    """Each row is one executed op. Its operands are named by the files that they were dumped to.

    PyPTO 9.2 puts a semicolon between operands, and earlier ones a comma.
    """
    whole: dict[str, str] = {}  # the view by which a loop body takes in a named tensor -> that name
    for row in rows:
        sources, extents = re.split(", |;", row["inputTensors"]), _sizes(row["inputValidShape"])
        if row["opCode"] == "VIEW" and sources[0] in names and row["outputSymbol"].startswith("INCAST"):
            whole[row["outputTensor"]] = names[sources[0]]
        elif row["opCode"] == "VIEW":
            region = _sizes(row["offset"])[0], _sizes(row["outputValidShape"])[0]
            yield Access(False, whole.get(sources[0], ""), extents[0], *region)
        elif row["opCode"] == "ASSEMBLE":
            yield Access(
                True, row["outputSymbol"], _sizes(row["outputValidShape"])[0], _sizes(row["offset"])[0], extents[0]
            )
        elif row["opCode"] != "RESHAPE":  # which names the same memory anew, and reads none of it
            for source, extent in zip(sources, extents, strict=False):
                if source in whole:
                    yield Access(False, whole[source], extent, (0,) * len(extent), extent)


def _bytes_moved(function: dict[str, Any]) -> int:
    total = 0
    for op in _ops(function):
        if op.opcode.endswith(("COPY_IN", "COPY_OUT")) or op.opcode == "GATHER":
            tile = op.inputs[0] if op.opcode.endswith("COPY_OUT") else op.outputs[0]
            written = op.outputs[0].dtype  # the cube may narrow its sums as it stores them
            rows = min(tile.shape[0], op.attributes.get("curH") or math.inf)  # and it leaves out rows of padding
            total += rows * math.prod(tile.shape[1:]) * pypto.bytes_of(getattr(pypto.DataType, f"DT_{written}"))
    return total


def _producers(graph: dict[TaskKey, dict[str, Any]], places: dict[TaskKey, int]) -> dict[TaskKey, set[int]]:
    """For each task, the places of those that it waits for. A hub has no place, and only passes dependencies on."""
    producers: dict[TaskKey, set[int]] = {key: set() for key in graph}
    for key, place in places.items():
        pending = [key]
        while pending:
            for successor in graph[pending.pop()]["successors"]:
                if place not in producers[later := (key[0], successor)]:
                    producers[later].add(place)
                    pending += [later] * (later not in places)
    return producers


def profile(folder: Path, workspace_bytes: int) -> Profile:
    report = _find(folder, "CostModelSimulationOutput/_simulate.stat.report.txt")
    cycles = int(re.findall(r"Total Cycles\D*(\d+)", report.read_text())[0])
    graph = {
        (task["seqNo"], task["taskId"]): task for task in json.loads(_find(folder, "tmp_topo_json.json").read_text())
    }
    functions = {int(function["hash"]): function for function in _functions(folder, BLOCK_GRAPH)}
    traffic = {key: _bytes_moved(function) for key, function in functions.items()}
    opcodes = {key: frozenset(op.opcode for op in _ops(function)) for key, function in functions.items()}
    runs = sorted(
        (task["execStart"], task["execEnd"], core["coreType"], core["blockIdx"], (task["seqNo"], task["taskId"]))
        for core in json.loads(report.with_name("_simulate.swim.json").read_text())
        for task in core["tasks"]
        if core["coreType"] != "HUB"
    )
    producers = _producers(graph, {run[-1]: place for place, run in enumerate(runs)})
    stages: dict[int, int] = {}
    tasks = []
    for start, end, kind, core, key in runs:
        code, origin = graph[key]["funcHash"], (key[0], key[1] >> TASK_BITS, tuple(producers[key]))
        tasks.append(
            Task(kind, core, stages.setdefault(code, len(stages)), start, end, opcodes[code], *origin, traffic[code])
        )
    control_flow = program.control_flow(_find(folder, "kernel_aicpu").parent)
    is_rebuilt = program.READS_A_VALUE.search(control_flow + _find(folder, "program.json").read_text())
    trips = {(batch, task >> TASK_BITS) for batch, task in graph} if is_rebuilt else ()
    moved = sum(task.bytes_moved for task in tasks)
    return Profile(
        cycles, tasks, moved, workspace_bytes, len(trips), bool(program.READS_AN_ARGUMENT.search(control_flow))
    )
