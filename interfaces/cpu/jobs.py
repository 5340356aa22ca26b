"""Drives PyPTO's interpreter, compiler and cost model, and the emulator.

Runs only in a worker, and uses PyPTO's private names.
"""

import ctypes
import inspect
import os
from pathlib import Path
from typing import Any

import pypto
import torch
from pypto import pypto_impl
from pypto.frontend.parser import entry

from pypto_moe import kernels
from pypto_moe.interfaces.cpu import artifacts, toolchain
from pypto_moe.interfaces.cpu.emulator import program, scheduler
from pypto_moe.interfaces.cpu.emulator.build import Binaries
from pypto_moe.interfaces.cpu.emulator.image import Image
from pypto_moe.interfaces.cpu.results import Compiled, Profile, Trace
from pypto_moe.interfaces.runtime import cache
from pypto_moe.interfaces.runtime.launch import Launch, load_kernel
from pypto_moe.interfaces.runtime.npu import variants
from pypto_moe.interfaces.runtime.nz import nz_strips
from pypto_moe.kernels.catalog import OUTPUT
from pypto_moe.kernels.chips import ASCEND_910, Chip


def _data(tensor: pypto.Tensor) -> Any:
    return pypto_impl.DeviceTensorData(tensor.dtype, tensor.data_ptr, list(tensor.ori_shape))


def _dynamic_axes(definition: pypto.Tensor) -> list[int]:
    return [axis for axis, size in enumerate(definition.shape) if size is pypto.DYNAMIC]


def _options_of(launch: Launch) -> dict[str, int]:
    """A launch with no tiling has no chip either, and no option that differs between chips on the CPU."""
    chip = launch.choice.chip if launch.choice else ASCEND_910
    return variants.options_of(launch.kernel, chip, launch.scheduling, launch.keeps_schedule)


def _compile(
    launch: Launch, nz: tuple[str, ...], goldens: list[torch.Tensor] | None = None, model: bool = False, **options: Any
) -> int:
    """Compile the launch's kernel as the device would get it. Returns its workspace in bytes, if fully compiled."""
    shipped = load_kernel(launch.kernel)
    options |= variants.jit_arguments(shipped, **_options_of(launch), run_mode=pypto.RunMode.SIM)
    kernel = pypto.frontend.jit(shipped._original_func, **options)
    definitions, parameters = kernel._cached_signature
    kernel.kwargs = {name: launch.keywords[name] for name in parameters}

    storage, tensors = [], []  # PyPTO keeps only pointers
    for name, tensor, definition in zip(launch.kernel.tensors, launch.arguments(), definitions, strict=True):
        if tensor.is_meta:
            tensor = torch.empty_like(tensor, device="cpu")
        elif name in nz:
            tensor = nz_strips(tensor).contiguous().view(tensor.shape)
        dynamic = _dynamic_axes(definition)
        layout = pypto.TileOpFormat.TILEOP_NZ if name in nz else pypto.TileOpFormat.TILEOP_ND
        storage.append(tensor)
        tensors.append(
            pypto.from_torch(tensor, name=definition.name, dynamic_axis=dynamic or None, tensor_format=layout)
        )

    def hand_over_data(*_: object, **__: object) -> None:
        # PyPTO's version copies from a device, which without CANN leaves zeros and makes every check pass.
        if goldens is not None:
            expected = [pypto_impl.DeviceTensorData(pypto.DT_FP16, 0, [0, 0])] * len(tensors)
            for name, golden in zip(launch.having(OUTPUT), goldens, strict=True):
                expected[launch.place(name)] = _data(pypto.from_torch(golden))
            pypto_impl.SetVerifyData([_data(tensor) for tensor in tensors], [], expected)

    kernel._setup_verify_data = entry.setup_verify_data = hand_over_data  # the second is its place from 9.2
    with pypto.options("jit_scope"):
        kernel._set_config_option()
        pypto_impl.DeviceInit()
        handle = pypto_impl.OperatorBegin()
        kernel.compile(tensors)
        if "host_options" in options:
            return 0
        pypto_impl.OperatorEnd(handle)
        workspace = pypto_impl.GetWorkSpaceSize(handle, [_data(tensor) for tensor in tensors], [])
        if model:
            kernel._run_with_cpu(tensors, [])
        return workspace


def _load_interpreter(library: Path) -> None:
    ctypes.CDLL(str(Path(pypto.__file__).parent / "lib/libc_sec.so"))
    ctypes.CDLL(str(library), mode=ctypes.RTLD_GLOBAL)


def _record_tiles() -> None:
    """The traced graph does not list an op's tile, so carry it in the name of the op's file."""
    locate = getattr(pypto_impl, artifacts.DIALECT.set_location)

    def locate_with_tile(file: str, *rest: Any) -> None:
        locate(f"{file}{artifacts.TILE_MARK}{pypto.get_vec_tile_shapes()}", *rest)

    setattr(pypto_impl, artifacts.DIALECT.set_location, locate_with_tile)


def interpret(
    folder: Path, launch: Launch, library: Path, nz: tuple[str, ...] = (), trace: bool = False
) -> tuple[list[bytes], Trace | None]:
    """The bytes of each output and, if asked for, the traced graph."""
    _load_interpreter(library)
    if trace:
        _record_tiles()
    else:  # Threads reorder a matmul's sums, and a traced run is the golden of the verifier's, which has one thread.
        torch.set_num_threads(min(len(os.sched_getaffinity(0)), 4))
    verify = {"enable_pass_verify": True, "pass_verify_pass_filter": [], "pass_verify_save_tensor": trace}
    # An output is dumped only if it has a golden, whatever that holds.
    goldens = list(launch.having(OUTPUT).values())
    _compile(launch, nz, goldens, verify_options=verify, host_options={"compile_stage": pypto.CompStage.TENSOR_GRAPH})
    outputs = [artifacts.output_bytes(folder, launch.place(name)) for name in launch.having(OUTPUT)]
    return outputs, artifacts.trace(folder, list(launch.kernel.tensors)) if trace else None


def graph(folder: Path, launch: Launch, nz: tuple[str, ...]) -> Trace:
    _record_tiles()
    _compile(launch, nz, host_options={"compile_stage": pypto.CompStage.TENSOR_GRAPH})
    return Trace(artifacts.traced_ops(folder), [], list(launch.kernel.tensors))


def compile_fully(
    folder: Path,
    launch: Launch,
    nz: tuple[str, ...],
    checkpoints: list[str],
    library: Path | None,
    goldens: list[torch.Tensor] | None,
) -> Compiled:
    """Run every compiler pass. With `goldens`, also run the graph again at each checkpoint."""
    if library is None:
        workspace, failures = _compile(launch, nz), []
    else:
        _load_interpreter(library)
        verify = {"enable_pass_verify": True, "pass_verify_pass_filter": checkpoints}
        workspace = _compile(launch, nz, goldens, verify_options=verify)
        failures = artifacts.checkpoint_failures(folder, checkpoints)
    return Compiled(workspace, artifacts.logged_errors(folder), failures, artifacts.instructions(folder))


def _variant(launch: Launch, nz: tuple[str, ...], chip: Chip) -> str:
    """A name for all that the generated code depends on. As on the chip, it serves any size of a dynamic axis."""
    kernel = load_kernel(launch.kernel)
    modules = kernel._original_func, load_kernel.__wrapped__, _compile, program
    files = [*sorted(Path(kernels.__path__[0]).rglob("*.py")), *(Path(inspect.getfile(m)) for m in modules)]
    tensors = [
        (tensor.dtype, [None if axis in _dynamic_axes(definition) else n for axis, n in enumerate(tensor.shape)])
        for tensor, definition in zip(launch.arguments(), kernel._cached_signature[0], strict=True)
    ]
    sources = [path.read_bytes() for path in files]
    options = launch.keywords, _options_of(launch)
    return f"{kernel.__name__}-{toolchain.digest(toolchain.pypto_build(), chip, sources, tensors, nz, options)}"


def generate(folder: Path, launch: Launch, nz: tuple[str, ...], chip: Chip) -> Path:
    """The folder in the cache that holds the launch's device program and generated C++."""

    def make(draft: Path) -> None:
        # PyPTO generates code only where it finds CANN and the pto headers. At this stage it opens neither.
        (folder / "cann/include/pto").mkdir(parents=True, exist_ok=True)
        os.environ.update(dict.fromkeys(("ASCEND_HOME_PATH", "PTO_TILE_LIB_CODE_PATH"), str(folder / "cann")))
        pypto_impl.SetPassDefaultConfig("print_program", True)
        _compile(launch, nz, host_options={"compile_stage": pypto.CompStage.CODEGEN_INSTRUCTION})
        program.save(artifacts.generated_code(folder), list(launch.kernel.tensors), draft)
        program.load(launch.kernel.name, chip, draft)  # what cannot be read is not kept

    return cache.cached(f"generated/{_variant(launch, nz, chip)}", make)


def emulate(
    folder: Path, launch: Launch, image: Image, code: program.Program, binaries: Binaries, seed: int
) -> scheduler.Emulation:
    return scheduler.Scheduler(code, binaries, image, seed).run()


def model(folder: Path, launch: Launch, nz: tuple[str, ...]) -> Profile:
    pypto.set_global_config("simulation.draw_function_graph", False)
    workspace = _compile(launch, nz, model=True)
    if errors := artifacts.logged_errors(folder):
        raise RuntimeError(f"PyPTO logged {len(errors)} errors")
    return artifacts.profile(folder, workspace)
