"""Checks of generated code that need no run, and so neither clang nor the pto headers."""

import re
from collections.abc import Iterator

from pypto_moe.interfaces.cpu.emulator.findings import Finding, Kind
from pypto_moe.interfaces.cpu.emulator.program import Leaf, Program, Root, Task

DTYPES = {"float": "FP32", "half": "FP16", "bfloat16_t": "BF16", "int32_t": "INT32", "int8_t": "INT8"}
# A pointer's type, and the attribute that names its raw tensor, which comes last in every version's macro.
ADDRESS = re.compile(r"\(__gm__ (\w+) ?\*\)\(*\w*GET_PARAM_ADDR\w*\([^()]*?(\d+)\)")
# UBTileTensorFP32Dim2_6 ubTensor_7((uint64_t)UB_S8320_E16512_T, ...: a tile, its address, and the buffer in that.
TILE = re.compile(r"(ubTensor_\d+)\(([^,;\n]*(UB_S\d+_E\d+)[^,;\n]*)")
# An instruction and its first argument, which is the one it writes.
INSTRUCTION = re.compile(r"\s*(T\w+)(?:<.*?>)?\((ubTensor_\d+)")


def _addresses(leaf: Leaf) -> list[tuple[int, str, int]]:
    return [
        (number, c_type, int(attribute))
        for number, line in enumerate(leaf.source.split("\n"), 1)
        for c_type, attribute in ADDRESS.findall(line)
    ]


def _is_operand(root: Root, task: Task, index: int) -> bool:
    """A reshape within the workspace is another raw tensor at the same place, and a task may name either."""
    if index in task.operands or not 0 <= index < len(root.tensors) or root.tensors[index].role:
        return index in task.operands
    places = [(tensor.role, tensor.offset, tensor.size, tensor.description.split()[-1]) for tensor in root.tensors]
    return places[index] in (places[operand] for operand in task.operands)


def unbound_addresses(program: Program) -> list[Finding]:
    """Addresses read from an attribute that names no operand of the task, or one of another type."""
    addresses = {number: _addresses(leaf) for number, leaf in program.leaves.items()}
    findings = []
    for root in program.roots:
        for task in root.tasks:
            for line, c_type, attribute in addresses.get(task.leaf, ()):
                index = task.attributes[attribute] if attribute < len(task.attributes) else -1
                description = root.tensors[index].description if 0 <= index < len(root.tensors) else "none"
                if not _is_operand(root, task, index) or not description.endswith(DTYPES.get(c_type, "")):
                    message = f"a pointer to {c_type} gets the address of raw tensor {index} <{description}>"
                    place = program.leaves[task.leaf].place(line)
                    findings.append(Finding(Kind.UNBOUND_ADDRESS, program.kernel, message, place))
    return list(dict.fromkeys(findings))


def _repeated_scatters(leaf: Leaf) -> Iterator[tuple[int, str]]:
    tiles = {tile: (address, buffer) for tile, address, buffer in TILE.findall(leaf.source)}
    scattered: dict[str, set[str]] = {}  # by buffer, the addresses scattered into since it was last written
    for number, line in enumerate(leaf.source.split("\n"), 1):
        call = INSTRUCTION.match(line)
        if not call or call[2] not in tiles:
            continue
        address, buffer = tiles[call[2]]
        targets = scattered.setdefault(buffer, set())
        if not call[1].lower().startswith("tscatter"):
            targets.clear()
        elif address in targets:
            yield number, call[1]
        else:
            targets.add(address)


def shared_scatter_targets(program: Program) -> list[Finding]:
    """Scatters into a buffer that still holds another scatter's result. The chip scatters in place.

    This sees one task at a time, and also reports a deliberate scatter into another's result.
    """
    return [
        Finding(
            Kind.SHARED_SCATTER_TARGET,
            program.kernel,
            f"{instruction} writes into the result of an earlier scatter",
            leaf.place(line),
        )
        for leaf in program.leaves.values()
        for line, instruction in _repeated_scatters(leaf)
    ]
