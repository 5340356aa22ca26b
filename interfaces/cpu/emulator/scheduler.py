"""Plays the chip's scheduler for one launch. Runs only in a worker, since generated code can crash."""

import ctypes
import random
import re
from ctypes import c_int64, c_uint32, c_uint64
from typing import Any, NamedTuple

from pypto_moe.interfaces.cpu.emulator import core, memory
from pypto_moe.interfaces.cpu.emulator.build import Binaries
from pypto_moe.interfaces.cpu.emulator.findings import Finding, Kind
from pypto_moe.interfaces.cpu.emulator.image import Image, Result
from pypto_moe.interfaces.cpu.emulator.program import Program, RawTensor, Root
from pypto_moe.interfaces.cpu.results import Emulated
from pypto_moe.kernels.catalog import OUTPUT

LARGEST_SPILL = 1 << 20  # more than any buffer of a core holds
MAX_EXPRESSIONS = 1 << 16
MAX_ENDED_TASKS = 100  # a fault ends its task, and this many end the launch

# Debug-only asserts that fire in kernels whose results are right. Matched against "file: condition".
HARMLESS_ASSERTS = re.compile(
    "|".join(
        (
            # Empty tiles, past the last valid row. Each release of the headers words these in its own way.
            r"(?i:t(load|store))\w*\.hpp: \w+\.GetShape\((pto::)?GlobalTensorDim::DIM_0\) > 0",
            r"T(AddS|DivS|MulS|Mins)\.hpp: (false|\(?dstValidRow != 0)",
            r"\w+\.hpp: (dstValidRow|validRows?) > 0",
            # How PyPTO calls these instructions in any kernel.
            r"TCmp\.hpp: src0\.GetValidCol\(\) == dst\.",
            r"TMrgSort\.hpp: srcCol % ",
            r"TGather\.hpp: dst\.GetValidCol\(\) == ",
        )
    )
)


class Emulation(NamedTuple):
    findings: list[Finding]
    results: list[Result]
    statistics: Emulated


class NativeRoot:
    """What is the same in each trip of a root, as the core takes it."""

    def __init__(self, root: Root) -> None:
        places = [(1, index) if tensor.role else (0, tensor.offset) for index, tensor in enumerate(root.tensors)]
        self.locations = core.array(c_uint32, [word for place in places for word in place])
        self.attributes = [core.array(c_uint64, task.attributes) for task in root.tasks]
        stack = len(root.tensors)  # it follows the raw tensors in each trip's table
        self.operands = [core.array(c_int64, [*task.operands, stack]) for task in root.tasks]


class Scheduler:
    """The control flow calls back once for each loop trip, which runs to its end."""

    def __init__(self, program: Program, binaries: Binaries, image: Image, seed: int) -> None:
        self.program, self.launch = program, image.launch
        self.core = core.load(binaries.core, program.chip)
        self.leaves = {number: core.find(function) for number, function in binaries.leaves.items()}
        self.control_flow = core.find(binaries.control_flow)
        self.native_roots = [NativeRoot(root) for root in program.roots]

        self.memory = memory.GlobalMemory()
        self.arguments = self.memory.upload(image, program.arguments)
        self.stack = self.memory.allocate(program.last_spill + LARGEST_SPILL)
        self.workspace = self.memory.allocate(max(root.workspace_size for root in program.roots))
        self.slots = dict(zip(program.argument_slots, self.arguments, strict=True))
        self.slots_to_renew: set[int] = set()  # assemble slots whose next writer starts a new tensor
        self.expressions = (c_uint64 * MAX_EXPRESSIONS)()

        self.random = random.Random(seed)
        self.findings: dict[tuple[int, str], Finding] = {}
        self.leaf = self.tasks = self.ended_tasks = 0
        self.error: BaseException | None = None

    def run(self) -> Emulation:
        outputs = core.array(core.Output, [self._watched(name) for name in self.launch.having(OUTPUT)])
        reporter = core.Reporter(self._report)
        counts = self.core.emulator_start_launch(reporter, self.memory.start, self.memory.end, outputs, len(outputs))
        arguments = [
            core.Argument(argument.address, like.dim(), core.array(c_int64, like.shape))
            for argument, like in zip(self.arguments, self.launch.arguments(), strict=True)
        ]
        calls = core.Scheduler(
            ctypes.addressof(self.expressions), core.RunTrip(self._on_trip), core.RenewSlot(self.slots_to_renew.add)
        )
        self.control_flow(core.array(core.Argument, arguments), c_int64(len(arguments)), ctypes.byref(calls))
        if self.error:
            raise self.error
        return Emulation(
            list(self.findings.values()),
            [self._result(name, output) for name, output in zip(self.launch.having(OUTPUT), outputs, strict=True)],
            Emulated(self.tasks, counts.contents.empty_copies, counts.contents.empty_vector_instructions),
        )

    def _watched(self, name: str) -> core.Output:
        like = self.launch.tensors[name]
        row_length = like.shape[-1] * like.element_size()
        return core.Output(self.arguments[self.launch.place(name)].address, like.nbytes, row_length, row_length, 0)

    def _result(self, name: str, output: core.Output) -> Result:
        size = self.launch.tensors[name].element_size()
        columns = slice(output.first_written // size, -(-output.end_written // size))
        return Result(ctypes.string_at(output.address, output.size), columns if output.end_written else slice(None))

    def _report(self, kind: bytes, line: int, text: bytes, excess: int) -> None:
        message = text.decode(errors="replace")
        if not HARMLESS_ASSERTS.match(message):
            place = self.program.leaves[self.leaf].place(line)
            self.findings[self.leaf, message] = Finding(
                Kind(kind.decode()), self.program.kernel, message, place, excess
            )

    def _on_trip(self, root: int) -> bool:
        """Returns whether to go on."""
        try:
            if root < len(self.program.roots):  # larger numbers are barriers and hints
                self._run_trip(self.program.roots[root], self.native_roots[root])
        except BaseException as error:  # it cannot pass through the native code
            self.error = error
        return not self.error and self.ended_tasks < MAX_ENDED_TASKS

    def _locate(self, root: Root, tensor: RawTensor) -> core.Tensor:
        if tensor.role == "incast":
            return self.slots[root.incast_slots[tensor.number]]
        if tensor.role != "outcast":
            return core.Tensor(self.workspace.address + tensor.offset, tensor.size, tensor.size)
        for slot in root.outcast_slots[tensor.number]:
            is_half_filled = slot in self.program.assemble_slots and slot not in self.slots_to_renew
            if slot in self.program.argument_slots or (is_half_filled and slot in self.slots):
                return self.slots[slot]
        if tensor.reshape_of >= 0:
            return self.slots[root.incast_slots[tensor.reshape_of]]
        return self.memory.lend(tensor.size)

    def _bind(self, root: Root) -> list[core.Tensor]:
        """Where each raw tensor is in this trip."""
        self.memory.take_back({tensor.address for tensor in self.slots.values()})
        ctypes.memset(self.workspace.address, memory.POISON, root.workspace_size)
        tensors = [self._locate(root, tensor) for tensor in root.tensors]
        for raw, tensor in zip(root.tensors, tensors, strict=True):
            if raw.role == "outcast":
                for slot in root.outcast_slots[raw.number]:
                    self.slots[slot] = tensor
                    self.slots_to_renew.discard(slot)
        return tensors

    def _run_trip(self, root: Root, native: NativeRoot) -> None:
        """Runs the tasks in a random order that their dependencies allow."""
        tensors = self._bind(root)
        table = core.array(core.Tensor, [*tensors, self.stack])
        addresses = core.array(c_uint64, [tensor.address for tensor in tensors])
        shared = map(ctypes.addressof, (self.expressions, native.locations, addresses))
        call = core.Call(None, *shared, self.workspace.address, self.stack.address)
        is_whole = self.program.has_twins and self.expressions[0]  # the control flow says if all tiles are whole
        waits_for = [task.predecessors for task in root.tasks]
        ready = [number for number, count in enumerate(waits_for) if not count]
        while ready:
            number = ready.pop(self.random.randrange(len(ready)))
            if root.tasks[number].leaf in self.leaves:
                call.attributes = ctypes.addressof(native.attributes[number])
                self._run_task(root.tasks[number].leaf + is_whole, call, table, native.operands[number])
            for successor in root.tasks[number].successors:
                waits_for[successor] -= 1
                if not waits_for[successor]:
                    ready.append(successor)
        if any(waits_for):
            raise RuntimeError("some tasks of a loop trip never become ready")

    def _run_task(self, leaf: int, call: core.Call, table: Any, operands: Any) -> None:
        self.leaf = leaf
        self.tasks += 1
        self.ended_tasks += not self.core.emulator_run_task(self.leaves[leaf], call, table, operands, len(operands))
