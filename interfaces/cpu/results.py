"""What PyPTO's CPU tools report, free of PyPTO's types."""

from typing import Any, NamedTuple


class Operand(NamedTuple):
    dtype: str  # as PyPTO names it, less the prefix: "FP32", "BF16", "INT8" and so on
    shape: tuple[int, ...]
    is_nz: bool
    number: int  # the same wherever one tensor is used
    is_partial: bool  # how much of it is valid is known only at launch
    most_compared: int  # the operands of the longest min or max in that valid shape


class Op(NamedTuple):
    """One node of a PyPTO graph."""

    opcode: str
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    attributes: dict[str, Any]
    tile: tuple[int, ...]  # the vector tile that was set, known in a trace
    where: str  # file:line, if known


class Access(NamedTuple):
    """A region that the interpreter read from or wrote to a tensor."""

    is_write: bool
    tensor: str
    extent: tuple[int, ...]
    offset: tuple[int, ...]
    size: tuple[int, ...]


class Trace(NamedTuple):
    ops: list[Op]  # the graph as written, before any pass
    accesses: list[Access]  # in the order they ran
    arguments: list[str]  # names of the kernel's own tensors; any other that it writes is scratch


class Compiled(NamedTuple):
    workspace_bytes: int
    errors: list[str]  # ERROR lines of PyPTO's log
    checkpoint_failures: list[str]
    instructions: list[Op]  # the graph after all passes, in tiles


class Emulated(NamedTuple):
    tasks: int
    # Instructions that do nothing, and that the chip's guide allows.
    empty_copies: int
    empty_vector_instructions: int


class Task(NamedTuple):
    core_type: str  # "AIC" (cube) or "AIV" (vector)
    core: int
    stage: int  # tasks that run the same code share a stage
    start: int
    end: int
    opcodes: frozenset[str]
    batch: int  # of loop trips. Each begins when the one before has ended
    trip: int  # within its batch
    waits_for: tuple[int, ...]  # other tasks of its batch, by their places in the profile
    bytes_moved: int


class Profile(NamedTuple):
    cycles: int
    tasks: list[Task]
    bytes_moved: int  # between global memory and the cores, counting padded tiles in full
    workspace_bytes: int
    trips_built: int  # loop trips whose schedule a chip builds again at every launch
    reads_on_control_cpu: bool  # that building needs a tensor's value, and so waits for the op before
    spared_cycles: int = 0  # what a correction has taken off the cost model's own count

    @property
    def span(self) -> int:
        """The cycles from the start of the first task to the end of the last."""
        return max(task.end for task in self.tasks) - min(task.start for task in self.tasks)
