"""Runs a launch through PyPTO's CPU tools: interpreter, compiler and cost model, or through the emulator."""

import functools
import os
import shutil

import torch

from pypto_moe.interfaces.runtime import over_reads
from pypto_moe.interfaces.runtime.cpu import pool, toolchain
from pypto_moe.interfaces.runtime.cpu.emulator import execution, program, requirements
from pypto_moe.interfaces.runtime.cpu.emulator.program import Program
from pypto_moe.interfaces.runtime.cpu.results import Compiled, Emulated, Profile, Trace
from pypto_moe.interfaces.runtime.launch import KernelError, Launch

# The interpreter keeps every intermediate, about 60 bytes for each element of the widest per-token tensor.
MAX_ELEMENTS_AT_ONCE = 4 << 20


def require_memory(op: str, needed: float) -> None:
    """Refuse a call that the interpreter would need most of this machine's memory for."""
    limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 0.6
    if needed > limit:
        raise ValueError(
            f"{op} would need about {needed / 1e9:.0f} GB in PyPTO's interpreter, of {limit / 1e9:.0f} GB allowed. "
            "On the CPU, pass fewer tokens or experts."
        )


def fits_nz(weight: torch.Tensor) -> bool:
    """Whether PyPTO accepts this weight in the NZ layout."""
    rows, columns = weight.shape[-2:]
    return (
        weight.dtype in (torch.int8, torch.bfloat16, torch.float16)
        and rows % 16 == 0
        and columns * weight.element_size() % 32 == 0
    )


def _nz(launch: Launch, wanted: bool) -> tuple[int, ...]:
    return tuple(index for index in launch.weights if wanted and fits_nz(launch.tensors[index]))


def _own_storage(tensor: torch.Tensor) -> torch.Tensor:
    """Sending a view would send all of its storage."""
    tensor = tensor.detach()
    return tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.clone()


def _with_values(launch: Launch) -> Launch:
    """Scratch gets a value that would show in a result, as the leftovers in a device's memory would."""
    tensors = (
        torch.full_like(t, 3e4) if i in launch.scratch else _own_storage(t) for i, t in enumerate(launch.tensors)
    )
    return launch._replace(tensors=tuple(tensors))


def _without_values(launch: Launch) -> Launch:
    """Only int32 inputs can steer a kernel's control flow."""
    tensors = (
        _own_storage(t) if t.dtype == torch.int32 else torch.empty_like(t, device="meta") for t in launch.tensors
    )
    return launch._replace(tensors=tuple(tensors))


def _require_full_compile() -> None:
    if not shutil.which("g++"):
        raise KernelError("PyPTO's compiler runs g++, which was not found. Install it (apt install g++).")


def _interpret_whole(launch: Launch, soc: str, nz: bool, trace: bool) -> tuple[list[torch.Tensor], Trace]:
    toolchain.require_supported_pypto()
    library = toolchain.interpreter_library()
    dumps, graph = pool.call(
        "interpret", soc, launch=_with_values(launch), library=library, nz=_nz(launch, nz), trace=trace
    )
    targets = [launch.tensors[index] for index in launch.outputs]
    results = [
        torch.frombuffer(bytearray(dump), dtype=t.dtype).view(t.shape) for dump, t in zip(dumps, targets, strict=True)
    ]
    return results, graph


def _pieces(launch: Launch) -> list[Launch]:
    if not launch.per_token:
        return [launch]
    widest = max(tensor.shape[-1] for tensor in launch.tensors)
    step = max(MAX_ELEMENTS_AT_ONCE // widest // 256, 1) * 256  # whole blocks
    return [
        launch._replace(
            tensors=tuple(t[start : start + step] if i in launch.per_token else t for i, t in enumerate(launch.tensors))
        )
        for start in range(0, len(launch.tensors[launch.per_token[0]]), step)
    ]


def _write(launch: Launch, results: list[torch.Tensor]) -> None:
    for index, result in zip(launch.outputs, results, strict=True):
        launch.tensors[index].detach().copy_(result)


def interpret(launch: Launch, soc: str = "910", nz: bool = False) -> None:
    """Write the launch's outputs, all of them or none."""
    pieces = _pieces(launch)
    results = [_interpret_whole(piece, soc, nz, trace=False)[0] for piece in pieces]
    for piece, result in zip(pieces, results, strict=True):
        _write(piece, result)


def _checkpoints(trace: Trace, soc: str) -> list[str]:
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
    return ["InferDynShape", "InferParamIndex", "OoOSchedule" if soc == "950" else "CodegenPreproc"]


def verify(launch: Launch, soc: str = "910", nz: bool = True) -> tuple[Trace, Compiled]:
    """Interpret the launch, then compile it fully and compare the graph at each checkpoint with that result."""
    _require_full_compile()
    results, trace = _interpret_whole(launch, soc, nz, trace=True)
    library = toolchain.interpreter_library()
    compiled = pool.call(
        "compile_fully",
        soc,
        launch=_with_values(launch),
        nz=_nz(launch, nz),
        checkpoints=_checkpoints(trace, soc),
        library=library,
        goldens=results,
    )
    _write(launch, results)
    return trace, compiled


def graph(launch: Launch, soc: str = "910", nz: bool = True) -> Trace:
    """The traced graph alone, which takes no run and so has no accesses."""
    return pool.call("graph", soc, launch=_without_values(launch), nz=_nz(launch, nz))


def compile_fully(launch: Launch, soc: str = "910", nz: bool = True) -> Compiled:
    _require_full_compile()
    return pool.call(
        "compile_fully",
        soc,
        launch=_without_values(launch),
        nz=_nz(launch, nz),
        checkpoints=[],
        library=None,
        goldens=None,
    )


def generate(launch: Launch, soc: str = "910", nz: bool = True) -> Program:
    """The code that the chip would get. PyPTO generates it once for each variant of a kernel."""
    _require_full_compile()
    folder = pool.call("generate", soc, launch=_without_values(launch), nz=_nz(launch, nz), chip=soc)
    return program.load(launch.kernel, folder)


def emulate(launch: Launch, nz: bool = True) -> Emulated:
    """Run the code that a 910 would get, and write the launch's outputs. Any finding raises, and writes none."""
    if reason := requirements.missing():
        raise KernelError(reason)
    as_nz = _nz(launch, nz)
    return execution.run(generate(launch, "910", nz), over_reads.padded(launch, as_nz), as_nz)


def model(launch: Launch, soc: str = "910", nz: bool = True) -> Profile:
    _require_full_compile()
    run = functools.partial(pool.call, "model", soc, launch=_without_values(launch), nz=_nz(launch, nz))
    try:
        return run()
    except KernelError as error:
        # PyPTO's threaded host scheduler, on rare runs, fails this check of a sound program. A real fault repeats.
        if "F76003" not in str(error):
            raise
        return run()
