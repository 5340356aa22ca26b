"""Runs a launch through PyPTO's CPU tools: interpreter, compiler and cost model."""

import shutil

import torch

from pypto_moe.interfaces.runtime import pool, toolchain
from pypto_moe.interfaces.runtime.launch import KernelError, Launch
from pypto_moe.interfaces.runtime.results import Compiled, Profile, Trace

# The interpreter keeps every intermediate, about 60 bytes for each element of the widest per-token tensor.
MAX_ELEMENTS_AT_ONCE = 4 << 20


def fits_nz(weight: torch.Tensor) -> bool:
    """Whether PyPTO accepts this weight in the NZ layout."""
    rows, columns = weight.shape[-2:]
    return weight.element_size() <= 2 and rows % 16 == 0 and columns * weight.element_size() % 32 == 0


def _nz(launch: Launch, wanted: bool) -> tuple[int, ...]:
    return tuple(index for index in launch.weights if wanted and fits_nz(launch.tensors[index]))


def _own_storage(tensor: torch.Tensor) -> torch.Tensor:
    """Sending a view would send all of its storage."""
    tensor = tensor.detach()
    return tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.clone()


def _with_values(launch: Launch) -> Launch:
    return launch._replace(tensors=tuple(map(_own_storage, launch.tensors)))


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


def verify(launch: Launch, soc: str = "910", nz: bool = True) -> tuple[Trace, Compiled]:
    """Interpret the launch, then compile it fully and compare the graph at each checkpoint with that result."""
    _require_full_compile()
    results, trace = _interpret_whole(launch, soc, nz, trace=True)
    library = toolchain.interpreter_library()
    compiled = pool.call(
        "compile_fully", soc, launch=_with_values(launch), nz=_nz(launch, nz), chip=soc, library=library, goldens=results
    )
    _write(launch, results)
    return trace, compiled


def compile_fully(launch: Launch, soc: str = "910", nz: bool = True) -> Compiled:
    _require_full_compile()
    return pool.call(
        "compile_fully", soc, launch=_without_values(launch), nz=_nz(launch, nz), chip=soc, library=None, goldens=None
    )


def model(launch: Launch, soc: str = "910", nz: bool = True) -> Profile:
    _require_full_compile()
    return pool.call("model", soc, launch=_without_values(launch), nz=_nz(launch, nz))
