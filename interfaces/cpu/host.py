"""Runs a launch through PyPTO's CPU tools: interpreter, compiler and cost model, or through the emulator."""

import os
import shutil
from collections.abc import Collection, Iterable

import torch

from pypto_moe.interfaces.cpu import estimates, pool, splitting, toolchain
from pypto_moe.interfaces.cpu.emulator import execution, program, requirements
from pypto_moe.interfaces.cpu.emulator.program import Program
from pypto_moe.interfaces.cpu.results import Compiled, Emulated, Profile, Trace
from pypto_moe.interfaces.runtime.launch import KernelError, Launch
from pypto_moe.interfaces.runtime.npu import padding
from pypto_moe.interfaces.runtime.nz import fits_nz
from pypto_moe.kernels.catalog import OUTPUT, SCRATCH
from pypto_moe.kernels.chips import ASCEND_910, CHIPS, Chip
from pypto_moe.kernels.specs import FP8, Format, require_member

RUNNERS = ("interpreter", "emulator")


def nz_weights(launch: Launch, wanted: bool | Collection[str]) -> tuple[str, ...]:
    """True stands for the experts' weights, as vLLM-Ascend lays them out by default. A gate must be named."""
    names = wanted if isinstance(wanted, Collection) else ("w13", "w2", "shared_w13", "shared_w2", "w") * wanted
    return tuple(name for name, weight in launch.cube_weights().items() if name in names and fits_nz(weight))


def _own_storage(tensor: torch.Tensor) -> torch.Tensor:
    """Sending a view would send all of its storage."""
    tensor = tensor.detach()
    return tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.clone()


def _with_values(launch: Launch) -> Launch:
    """Scratch gets a value that would show in a result, as the leftovers in a device's memory would."""
    tensors = {name: _own_storage(tensor) for name, tensor in launch.having().items()}
    scratch = {name: torch.full_like(tensor, 3e4) for name, tensor in launch.having(SCRATCH).items()}
    return launch.with_tensors(**tensors | scratch)


def _without_values(launch: Launch) -> Launch:
    """Only int32 inputs keep their values, since only those can be loop bounds."""
    tensors = {
        name: _own_storage(tensor) if tensor.dtype == torch.int32 else torch.empty_like(tensor, device="meta")
        for name, tensor in launch.having().items()
    }
    return launch.with_tensors(**tensors)


def _require_full_compile() -> None:
    if not shutil.which("g++"):
        raise KernelError("PyPTO's compiler runs g++, which was not found. Install it (apt install g++).")


def _interpret_whole(launch: Launch, chip: Chip, nz: bool, trace: bool) -> tuple[list[torch.Tensor], Trace]:
    library = toolchain.interpreter_library()
    dumps, graph = pool.call(
        "interpret", chip, launch=_with_values(launch), library=library, nz=nz_weights(launch, nz), trace=trace
    )
    targets = launch.having(OUTPUT).values()
    results = [
        torch.frombuffer(bytearray(dump), dtype=t.dtype).view(t.shape) for dump, t in zip(dumps, targets, strict=True)
    ]
    return results, graph


def _write(launch: Launch, results: Iterable[torch.Tensor]) -> None:
    for (name, target), result in zip(launch.having(OUTPUT).items(), results, strict=True):
        columns = launch.own_columns(name)  # another thread may have written the others meanwhile
        target.detach()[..., columns] = result[..., columns]


def interpret(launch: Launch, chip: Chip = ASCEND_910, nz: bool = False) -> None:
    """Write the launch's outputs, all of them or none."""
    drafts = {name: output.detach().clone() for name, output in launch.having(OUTPUT).items()}
    pieces = splitting.pieces(launch.with_tensors(**drafts))
    for piece in pieces:
        estimates.require_memory(piece)
    for piece in pieces:
        _write(piece, _interpret_whole(piece, chip, nz, trace=False)[0])
    _write(launch, drafts.values())


def _checkpoints(trace: Trace, chip: Chip) -> list[str]:
    """The passes after which PyPTO's verifier can follow this graph.

    On a padded block, PyPTO's own docs count only those from InferDynShape on.
    """
    if any(operand.dtype == "FP8E4M3" for op in trace.ops if op.opcode == "CAST" for operand in op.outputs):
        return []  # it compares what passes between tasks, and throws on that type
    if any(op.opcode == "GATHER" for op in trace.ops):
        # Later, like tasks share one function. The chip's gather takes its offsets from each call, but the verifier
        # takes the first call's.
        return ["InferDynShape"]
    # For a 950, the next pass moves in-buffer views, which emit no code, behind their readers.
    return ["InferDynShape", "InferParamIndex", "OoOSchedule" if chip.is_950 else "CodegenPreproc"]


def verify(launch: Launch, chip: Chip = ASCEND_910, nz: bool = True) -> tuple[Trace, Compiled]:
    """Interpret the launch, then compile it fully and compare the graph at each checkpoint with that result."""
    _require_full_compile()
    results, trace = _interpret_whole(launch, chip, nz, trace=True)
    library = toolchain.interpreter_library()
    compiled = pool.call(
        "compile_fully",
        chip,
        launch=_with_values(launch),
        nz=nz_weights(launch, nz),
        checkpoints=_checkpoints(trace, chip),
        library=library,
        goldens=results,
    )
    _write(launch, results)
    return trace, compiled


def graph(launch: Launch, chip: Chip = ASCEND_910, nz: bool = True) -> Trace:
    """The traced graph alone, which takes no run and so has no accesses."""
    return pool.call("graph", chip, launch=_without_values(launch), nz=nz_weights(launch, nz))


def compile_fully(launch: Launch, chip: Chip = ASCEND_910, nz: bool = True) -> Compiled:
    _require_full_compile()
    return pool.call(
        "compile_fully",
        chip,
        launch=_without_values(launch),
        nz=nz_weights(launch, nz),
        checkpoints=[],
        library=None,
        goldens=None,
    )


def generate(launch: Launch, chip: Chip = ASCEND_910, nz: bool = True) -> Program:
    """The code that the chip would get. PyPTO generates it once for each variant of a kernel."""
    _require_full_compile()
    folder = pool.call(
        "generate", chip, launch=_without_values(launch), nz=nz_weights(launch, nz), chip=CHIPS[chip.name]
    )
    return program.load(launch.kernel.name, chip, folder)


def emulate(launch: Launch, nz: bool = True, chip: Chip = ASCEND_910) -> Emulated:
    """Run the code that the chip would get, and write the launch's outputs. Any finding raises, and writes none."""
    if reason := requirements.missing():
        raise KernelError(reason)
    as_nz = nz_weights(launch, nz)
    return execution.run(generate(launch, chip, nz), padding.padded(launch, as_nz), as_nz)


def model(launch: Launch, chip: Chip = ASCEND_910, nz: bool = True) -> Profile:
    _require_full_compile()
    return pool.call("model", chip, launch=_without_values(launch), nz=nz_weights(launch, nz))


def runner(format: Format | None = None) -> str:
    """Which of RUNNERS runs an op on CPU tensors, whose weights have this format."""
    name = os.environ.get("PYPTO_MOE_CPU") or RUNNERS[0]
    require_member("PYPTO_MOE_CPU", name, RUNNERS)
    if format is not FP8:
        return name
    # The interpreter saturates a 950's fp8 weights at 240, and rounds its fp8 activations to whole numbers.
    if reason := requirements.missing():
        raise KernelError(f"PyPTO's interpreter misreads a 950's fp8, so this call needs the emulator. {reason}")
    return "emulator"


def takes_whole(launch: Launch) -> bool:
    """Whether what runs CPU tensors can take a launch that cannot be cut into pieces."""
    return runner() == "emulator" or estimates.needed_bytes(launch) <= splitting.COMFORTABLE_BYTES


def run(launch: Launch, chip: Chip = ASCEND_910) -> None:
    if runner(launch.options.get("format")) == "interpreter":
        interpret(launch, chip)
    else:
        emulate(launch, chip=chip)
