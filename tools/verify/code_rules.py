"""Rules for the code that PyPTO generates. Each stands for a way in which PyPTO is known to miscompile a sound graph.

They read that code as text, so they need neither a compiler nor the pto headers.
"""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from pypto_moe.interfaces.cpu.emulator import inspection
from pypto_moe.interfaces.cpu.emulator.program import Leaf, Program, Root
from pypto_moe.interfaces.runtime.launch import Launch
from pypto_moe.interfaces.runtime.npu import padding
from pypto_moe.kernels import releases
from pypto_moe.kernels.releases import Release

Check = Callable[[Program, Launch], Iterator[str]]
RULES: dict[str, Check] = {}

FLAG = re.compile(r"(set|wait)_flag\(PIPE_(\w+), PIPE_(\w+), EVENT_ID(\d+)\)")
# Instructions that set and wait for a flag between the scalar and vector pipes within themselves, with its id.
# Later versions keep clear of those ids.
INNER_FLAGS = (
    (re.compile(r"TExpand<.*\b3>\("), "0"),  # along the last of four axes
    (re.compile(r"(?i)T(scatter|gatherElement|CumSum|Range|BitSort)"), "7"),
    (re.compile(r"TBitSort"), "6"),
)
BLOCK_BROADCAST = re.compile(r"Tbrcb<.*>\((\w+), (\w+)\)")
ARITHMETIC = re.compile(r"T(?:Add|Sub|Mul|Div)<.*>\((\w+), \w+, (\w+)[,)]")
TILE_TYPE = re.compile(r"using (UBTileTensor[A-Z]+?(\d*)Dim\w+) = .*Layout(\d)Dim<([\d, ]+)>")
COMBINED = re.compile(r"Shape2Dim\(1, \((\w+ \* sym\w+|sym\w+ \* 1)\)")  # a valid shape of 1 x (rows * columns)
# The result and the source of the instructions that know only one layout.
BY_ROWS = re.compile(r"(?:TRow\w+Single|TgatherElement|TCast)<.*>\((\w+), (\w+)[,)]")
COPY = re.compile(r"T(?:Load|Store).*?(ubTensor_\d+)")
GATHER = re.compile(r"Tgather<.*?>\((\w+)")
MOST_BURSTS = 4095
ROW_MAJOR_LOAD = re.compile(r"TLoad<CopyInMode::ND2NZ.*?\(\w+, (gmTensor_\d+)")
LOADED = re.compile(r"TLoad.*?\(\w+, (gmTensor_\d+)")
CORE_READ = re.compile(r"GetTensorData[^;]*?GET_PARAM_ADDR\w*\([^()]*?(\d+)\)")  # the attribute of the value's tensor
PLACE_ATTRIBUTES = 5  # an operand's raw tensor, and its offsets on up to four axes
TILE_CALL = re.compile(r"\s*(T\w+)(<.*?>)?\(((?:ub|gm|l1)Tensor_\d+.*)")
LAST_USE = re.compile(r"LastUse\dDim<([\d, ]+)>")  # 1 for each operand that is not read again
# Besides its first operand, an instruction writes this one.
SCRATCH_OPERAND = {"TRowMaxSingle": 2, "TRowSumSingle": 2, "TBitSort": 2, "TMrgSort": 2, "TgatherElement": 3}
SCRATCH_OPERAND |= {"TTrans": 2} | {f"TWhere{operands}": 1 for operands in ("TT", "TS", "ST", "SS")}


def rule(check: Check) -> None:
    RULES[check.__name__.removeprefix("_")] = check


def violations(program: Program, launch: Launch) -> list[str]:
    return list(dict.fromkeys(f"{name}: {text}" for name, check in RULES.items() for text in check(program, launch)))


@rule
def _bound_addresses(program: Program, launch: Launch) -> Iterator[str]:
    """PyPTO 0.2.0 gives a gather no address for part of an index that its own loop body computes."""
    return map(str, inspection.unbound_addresses(program))


@rule
def _own_scatter_targets(program: Program, launch: Launch) -> Iterator[str]:
    """PyPTO 0.2.0 gives equal tiles one buffer, even if each is then scattered into."""
    return map(str, inspection.shared_scatter_targets(program))


def _inner_flags(line: str) -> set[tuple[str, ...]]:
    inner = INNER_FLAGS if releases.installed() is Release.WHEEL else ()
    events = [event for instruction, event in inner if instruction.match(line)]
    return {(*pipes, event) for event in events for pipes in (("V", "S"), ("S", "V"))}


@rule
def _free_flags(program: Program, launch: Launch) -> Iterator[str]:
    """PyPTO 0.2.0 hands out flags that some instructions use too. Setting one twice can hang the core."""
    for leaf in program.leaves.values():
        pending: set[tuple[str, ...]] = set()
        for number, line in enumerate(leaf.source.split("\n"), 1):
            flag = FLAG.match(line)
            if flag and flag[1] == "wait":
                pending.discard(flag.groups()[1:])
            elif flag or pending:
                taken = {flag.groups()[1:]} if flag else _inner_flags(line)
                for source, target, event in sorted(taken & pending):
                    place = leaf.place(number)
                    yield f"flag {source} -> {target}, id {event}, is set twice in {program.kernel} ({place})"
                pending |= taken if flag else set()


class Tile(NamedTuple):
    rows: int
    columns: int
    address: str
    item_bytes: int
    is_combined: bool  # a column of changing length, which `combine_axis` has laid out as a row


def _tiles(leaf: Leaf) -> dict[str, Tile]:
    shapes = {
        # A static layout lists the valid shape before the tile's own.
        name: ([1, *map(int, shape.split(",")[-int(axes) :])][-2:], int(bits or 8) // 8)
        for name, bits, axes, shape in re.findall(TILE_TYPE, leaf.source)
    }
    tiles = {}
    for kind, name, address, valid in re.findall(r"(UBTile\w+) (\w+)\(([^,;\n]*)(.*)", leaf.source):
        if kind in shapes:
            (rows, columns), item_bytes = shapes[kind]
            tiles[name] = Tile(rows, columns, address, item_bytes, rows == 1 and bool(COMBINED.search(valid)))
    return tiles


def _calls(program: Program, pattern: re.Pattern[str]) -> Iterator[tuple[list[Tile], str]]:
    """The tiles that `pattern` captures in each instruction that it matches, and its place."""
    for leaf in program.leaves.values():
        tiles = _tiles(leaf)
        for number, line in enumerate(leaf.source.split("\n"), 1):
            call = pattern.match(line)
            if call and tiles.keys() >= set(call.groups()):  # a 950's loops over outer axes make tiles of their own
                yield [tiles[name] for name in call.groups()], leaf.place(number)


@rule
def _whole_broadcasts(program: Program, launch: Launch) -> Iterator[str]:
    """PyPTO describes part of a column by the shape of all of it, which the pto headers do not allow in a broadcast."""
    for (spread, column), place in _calls(program, BLOCK_BROADCAST):
        if spread.rows < column.rows * column.columns:
            yield f"{program.kernel} broadcasts part of a tile ({place})"


@rule
def _kept_broadcasts(program: Program, launch: Launch) -> Iterator[str]:
    """PyPTO writes a result over a broadcast column of equal size, though their rows lie differently."""
    for (result, column), place in _calls(program, ARITHMETIC):
        if result.address == column.address and result.rows > 1 and result.columns > column.columns == 8:
            yield f"{program.kernel} overwrites a broadcast column before it has read all of it ({place})"


@rule
def _single_layout(program: Program, launch: Launch) -> Iterator[str]:
    """PyPTO lays a block of one column out as a row, and then reduces, gathers or casts it as if it had not."""
    for (result, source), place in _calls(program, BY_ROWS):
        if source.is_combined and result.rows > 1:
            yield f"{program.kernel} reads a column that is laid out as a row ({place})"


@rule
def _nonzero_masks(program: Program, launch: Launch) -> Iterator[str]:
    """Past the last row, such a column has length 0. Arithmetic between two short ones then clears the whole mask."""
    for (result, other), place in _calls(program, ARITHMETIC):
        if result.is_combined and other.is_combined and result.columns * result.item_bytes < 256:
            yield f"{program.kernel} may compute under a mask of all zeros, which the chip forbids ({place})"


@rule
def _burst_counts(program: Program, launch: Launch) -> Iterator[str]:
    """PyPTO copies each row of a tile as one burst, however many there are."""
    for (tile,), place in _calls(program, COPY):
        if tile.rows > MOST_BURSTS:
            yield f"{program.kernel} copies {tile.rows} rows at once, and the chip counts to {MOST_BURSTS} ({place})"


@rule
def _padded_gathers(program: Program, launch: Launch) -> Iterator[str]:
    """PyPTO does not pad a gather of one column by a matrix of indices, and the chip's compiler then refuses it."""
    for (tile,), place in _calls(program, GATHER):
        if tile.columns * tile.item_bytes % 32:
            yield f"{program.kernel} gathers into rows that are no multiple of 32 bytes ({place})"


def _reads_after_last_use(leaf: Leaf) -> Iterator[int]:
    tiles = {tile: (address, buffer) for tile, address, buffer in inspection.TILE.findall(leaf.source)}
    dead: set[tuple[str, str]] = set()
    for number, line in enumerate(leaf.source.split("\n"), 1):
        if not (call := TILE_CALL.match(line)):
            continue
        operands = [tiles.get(name) for name in re.findall(r"(?:ub|gm|l1)Tensor_\d+", call[3])]
        scratch = len(operands) - 1 if call[1] == "TCompare" else SCRATCH_OPERAND.get(call[1], 0)
        if dead.intersection(tile for place, tile in enumerate(operands) if place not in (0, scratch)):
            yield number
        marks = LAST_USE.search(call[2] or "")
        dead |= {
            tile
            for tile, mark in zip(operands, marks[1].split(", ") if marks else (), strict=False)
            if tile and mark == "1"
        }
        written = {tile[1] for place, tile in enumerate(operands) if tile and place in (0, scratch)}
        dead = {tile for tile in dead if tile[1] not in written}


@rule
def _last_uses(program: Program, launch: Launch) -> Iterator[str]:
    """PyPTO 0.2.0 marks a tile as used for the last time and reads it again. A 950's tile fusion may never write it."""
    for leaf in program.leaves.values() if program.has_twins else ():  # PyPTO makes twins only for tile fusion
        for line in _reads_after_last_use(leaf):
            yield f"{program.kernel} reads a tile after its last use ({leaf.place(line)})"


def _address_attribute(leaf: Leaf, tensor: str) -> tuple[int, int] | None:
    """The attribute that names this global tensor, and the line that declares it. None for the task's stack."""
    start = leaf.source.index(f" {tensor}(")
    address = inspection.ADDRESS.search(leaf.source, start, leaf.source.index("\n", start))
    return (int(address[2]), leaf.source.count("\n", 0, start) + 1) if address else None


@rule
def _own_reads(program: Program, launch: Launch) -> Iterator[str]:
    """Tasks that differ only in a constant of a read's expression get one task's code, and so compute the same.

    Only tasks that fill one tensor count. Others may repeat work, as when each casts its own copy of a row of scales.
    """
    for root in program.roots:
        for number, leaf in program.leaves.items():
            tasks = [task for task in root.tasks if task.leaf == number]
            if len(tasks) < 2 or not (reads := set(map(int, CORE_READ.findall(leaf.source)))):
                continue
            loads = (_address_attribute(leaf, name) for name in set(LOADED.findall(leaf.source)))
            sources = reads | {load[0] for load in loads if load}
            inputs = {
                (task.operands, *(tuple(task.attributes[at : at + PLACE_ATTRIBUTES]) for at in sources))
                for task in tasks
            }
            if len(inputs) < len(tasks):
                yield f"tasks of {program.kernel} that read a value share their code and all inputs ({leaf.place(1)})"


def _arguments_by_slot(program: Program) -> dict[int, int]:
    """An argument's own slot, and those of its reshapes."""
    arguments = {slot: index for index, slot in enumerate(program.argument_slots)}
    for root in program.roots:
        for tensor in root.tensors:
            if tensor.role == "outcast" and tensor.reshape_of >= 0:
                source = arguments.get(root.incast_slots[tensor.reshape_of])
                arguments |= {slot: source for slot in root.outcast_slots[tensor.number] if source is not None}
    return arguments


def _row_major_operands(program: Program, root: Root) -> Iterator[tuple[int, str]]:
    """The slot of each incast that the cube loads row-major, and where."""
    for task in root.tasks:
        leaf = program.leaves.get(task.leaf)
        if leaf is None or leaf.core != "aic":
            continue
        for name in set(ROW_MAJOR_LOAD.findall(leaf.source)):
            address = _address_attribute(leaf, name)
            if address and (tensor := root.tensors[task.attributes[address[0]]]).role == "incast":
                yield root.incast_slots[tensor.number], leaf.place(address[1])


@rule
def _room_for_loads(program: Program, launch: Launch) -> Iterator[str]:
    """PyPTO 0.2.0 loads a row-major matmul operand in whole tiles, so the launch must know of it and make room."""
    arguments, known = _arguments_by_slot(program), padding.spare_rows(launch)
    for root in program.roots:
        for slot, place in _row_major_operands(program, root):
            if slot in arguments and (name := program.arguments[arguments[slot]]) not in known:
                yield f"a matmul of {program.kernel} may read past the end of {name}, which gets no room ({place})"
