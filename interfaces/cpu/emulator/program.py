"""A kernel as the chip would get it: PyPTO's encoded device program and its generated C++.

`program.tifwkbintxt` is the program as text. The lines that matter:

    #input:2 -> #slot:2                     argument 2 lives in slot 2; a slot is a variable that holds an address
    #assembleSlot:0 -> #slot:13             a slot that loop trips fill piece by piece
    DevFunction 0 #name{"..."} #mem{4096}   a root: one trip of a loop body, and the bytes of its workspace
      <8 x 64 x DT_INT8> @1&-1 = #incast{0} #mem{512} #off{0}
                                            raw tensor 1: an incast (comes in), an outcast (goes out) or, unmarked,
                                            workspace at #off; after & is the incast it is a reshape of, or -1
      #incast:0 = %2@1 <- #slot:1           the slot that an incast is read from
      #outcast:0 = %3@3 -> #slot:15         the slots that an outcast is stored in
      %3@3 = !1 %2@1 #coa{[/*0*/12,/*1*/1,/*2*/?17]} #pred{0} #succ{[2]}
                                            task 1: outputs, inputs, attributes, how many tasks it waits for, and
                                            which wait for it; attribute 0 is its #cce number, and the rest are each
                                            operand's raw tensor, offsets and shapes; ?17 is entry 17 of a table of
                                            expressions that the control flow fills before each trip
    #cce-12 #CoreType:0 #FuncHash:2500      a leaf (sub-kernel), whose C++ file names the same hash

For a 950, each leaf also has a twin with static shapes, which serves the loop trips whose tiles are all whole.
"""

import json
import re
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pypto_moe.interfaces.runtime.launch import KernelError
from pypto_moe.kernels.chips import Chip

ENCODED = "program.tifwkbintxt"
ARGUMENTS = "arguments.json"
LEAVES = "kernel_aicore/*_ai[cv].cpp"
TWINS = "kernel_aicore/*_ai[cv]_main.cpp"
CONTROL_FLOW = ("kernel_aicpu/controlFlow_host*.cpp", "kernel_aicpu/control_flow_expr_table_*.cpp")
CONTROL_FLOW_HEADERS = "kernel_aicpu/*.h"

# Generated code that reads a tensor's value: on the control CPU, and there or on a core. Either stops PyPTO from
# keeping the schedule.
READS_AN_ARGUMENT, READS_A_VALUE = re.compile("GetInputData"), re.compile("Get(Input|Tensor)Data")

HUBS = (4, 6)  # the core types of tasks that only join dependencies
IS_EXPRESSION = 1 << 63  # marks an attribute that is an index into the expression table


@dataclass(frozen=True)
class RawTensor:
    description: str  # "8 x 64 x DT_INT8"
    reshape_of: int  # an incast's number, or -1
    role: str  # "incast", "outcast" or, for workspace, ""
    number: int  # among the incasts or outcasts
    size: int
    offset: int


@dataclass(frozen=True)
class Task:
    operands: frozenset[int]  # raw tensors
    attributes: list[int]
    predecessors: int
    successors: list[int]

    @property
    def leaf(self) -> int:
        """Its key in `Program.leaves`."""
        return self.attributes[0]


@dataclass(frozen=True)
class Root:
    workspace_size: int
    tensors: list[RawTensor]
    incast_slots: list[int]
    outcast_slots: list[list[int]]
    tasks: list[Task]


@dataclass(frozen=True)
class Leaf:
    path: Path  # of its C++, in the cache
    core: str  # "aiv" (vector) or "aic" (cube)
    source: str

    def place(self, line: int) -> str:
        return f"{self.path}:{line}"


@dataclass(frozen=True)
class Program:
    kernel: str
    chip: Chip
    has_twins: bool
    arguments: list[str]  # the names of its tensors
    roots: list[Root]
    leaves: dict[int, Leaf]  # hubs have none
    argument_slots: list[int]
    assemble_slots: set[int]
    control_flow: str  # the C++ of its loops and branches, which the chip runs on its control CPU

    @cached_property
    def last_spill(self) -> int:
        """The highest offset at which a task puts a tile on its stack, to make room in the core."""
        sources = (leaf.source for leaf in self.leaves.values())
        return max((at for source in sources for at in _numbers(r"GMStackBase \+ (\d+)", source)), default=0)


def save(output: Path, arguments: list[str], folder: Path) -> None:
    """Copy what `load` reads from one of PyPTO's output folders."""
    for pattern in (ENCODED, LEAVES, TWINS, *CONTROL_FLOW, CONTROL_FLOW_HEADERS):
        for path in output.glob(pattern):
            copy = folder / path.relative_to(output)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)
    (folder / ARGUMENTS).write_text(json.dumps(arguments))


def _numbers(pattern: str, text: str) -> list[int]:
    return [int(number) for number in re.findall(pattern, text)]


def _task(operands: str, attributes: str, predecessors: str, successors: str) -> Task:
    return Task(
        operands=frozenset(_numbers(r"@(\d+)", operands)),
        attributes=[
            IS_EXPRESSION | int(value) if mark else int(value) % IS_EXPRESSION
            for mark, value in re.findall(r"\*/(\??)(-?\d+)", attributes)
        ],
        predecessors=int(predecessors),
        successors=_numbers(r"\d+", successors),
    )


def _root(kernel: str, text: str) -> Root:
    tensors = re.findall(r"(?m)^ +<(.*?)> @\d+&(-?\d+) = (?:#(\w+cast)\{(\d+)\} )?#mem\{(\d+)\} #off\{(\d+)\}", text)
    tasks = re.findall(r"(?m)^ +(\S* = !\d+ \S*) #coa\{(.*?)\} #pred\{(\d+)\} #succ\{(.*?)\}", text)
    if len(tasks) != text.count("#coa{") or len(tensors) != len(re.findall(r"(?m)^ +<.*?> @", text)):
        raise KernelError(f"{kernel}: this PyPTO prints its device program in an unknown format")
    return Root(
        workspace_size=_numbers(r"#mem\{(\d+)", text.partition("\n")[0])[0],
        tensors=[
            RawTensor(description, int(reshape_of), role, int(number or -1), int(size), int(offset))
            for description, reshape_of, role, number, size, offset in tensors
        ],
        incast_slots=_numbers(r"#incast:\d+ = \S+ <- #slot:(\d+)", text),
        outcast_slots=[_numbers(r"slot:(\d+)", line) for line in re.findall(r"#outcast:\d+ = (.*)", text)],
        tasks=[_task(*fields) for fields in tasks],
    )


def _leaves(kernel: str, folder: Path, text: str, has_twins: bool) -> dict[int, Leaf]:
    found = [Leaf(path, path.stem[-3:], path.read_text()) for path in folder.glob(LEAVES)]
    if not found:
        raise KernelError(f"{kernel}: this PyPTO writes no AI-core code, since it was built without BUILD_WITH_CANN")
    by_hash = {_numbers(r"funcHash: (\d+)", leaf.source)[0]: leaf for leaf in found}
    listed = re.findall(r"#cce-(\d+) #CoreType:(\d+) #FuncHash:(\d+)", text)
    leaves: dict[int, Leaf] = {}
    for number, core_type, function_hash in listed:
        if int(core_type) in HUBS:
            continue
        if int(function_hash) not in by_hash:
            raise KernelError(f"{kernel}: PyPTO generated no AI-core code for a task of core type {core_type}")
        leaf = by_hash[int(function_hash)]
        if has_twins:  # tasks then count both, though the list does not
            twin = leaf.path.with_stem(f"{leaf.path.stem}_main")
            leaves |= {2 * int(number) - 1: leaf, 2 * int(number): Leaf(twin, leaf.core, twin.read_text())}
        else:
            leaves[int(number)] = leaf
    return leaves


def control_flow(folder: Path) -> str:
    """As one text, with its generated headers in place of the first line that includes each."""
    headers = {path.name: path.read_text() for path in folder.glob(CONTROL_FLOW_HEADERS)}
    names = "|".join(map(re.escape, headers))
    text = "\n".join(path.read_text() for pattern in CONTROL_FLOW for path in sorted(folder.glob(pattern)))
    return re.sub(rf'#include "({names})"', lambda line: headers.pop(line[1], ""), text)


def load(kernel: str, chip: Chip, folder: Path) -> Program:
    text = (folder / ENCODED).read_text(errors="replace")
    roots = [_root(kernel, body.split("\n  }\n")[0]) for body in re.split(r"DevFunction \d+ ", text)[1:]]
    has_twins = any(folder.glob(TWINS))
    return Program(
        kernel=kernel,
        chip=chip,
        has_twins=has_twins,
        arguments=json.loads((folder / ARGUMENTS).read_text()),
        roots=roots,
        leaves=_leaves(kernel, folder, text, has_twins),
        argument_slots=_numbers(r"#input:\d+ -> #slot:(\d+)", text),
        assemble_slots=set(_numbers(r"#assembleSlot:\d+ -> #slot:(\d+)", text)),
        control_flow=control_flow(folder),
    )
