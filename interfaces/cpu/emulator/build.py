"""Compiles the core and a program's C++ for this machine. Everything is cached by its content."""

import functools
import os
import platform
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from pypto_moe.interfaces.cpu import toolchain
from pypto_moe.interfaces.cpu.emulator import headers, requirements, translation
from pypto_moe.interfaces.cpu.emulator.program import Program
from pypto_moe.interfaces.runtime import cache, files
from pypto_moe.interfaces.runtime.launch import KernelError
from pypto_moe.kernels import releases
from pypto_moe.kernels.chips import ASCEND_910, ASCEND_950

COMMON_FLAGS = ("-std=c++17", "-fPIC")
CORE_FLAGS = (
    *("-O3", "-fno-strict-aliasing", "-fno-math-errno", "-fwrapv", "-ffp-contract=off", "-fno-semantic-interposition"),
    *(("-march=native",) if platform.machine() == "x86_64" else ()),
)
# Generated code only decodes arguments, so optimising it costs far more than it saves.
GENERATED_FLAGS = ("-O0", "-w", "-fno-exceptions", "-funwind-tables")
LEAF_FLAGS = (
    *GENERATED_FLAGS,
    *("-fsanitize-coverage=func,trace-loads,trace-stores", "-fno-sanitize-link-runtime"),  # shows scalar accesses
    "-Dalways_inline=unused",  # one copy of each instruction compiles faster
    "-D_DEBUG",  # turns on the pto headers' asserts
    "-DSUPPORT_TILE_TENSOR",
)
# What the chip's compiler defines: for the chip, and for each kind of core.
CHIP_MACROS = {
    ASCEND_910.name: ("__DAV_V220", "MEMORY_BASE", "__CCE_AICORE__=220", "__NPU_ARCH__=2201"),
    ASCEND_950.name: ("__DAV_V310", "REGISTER_BASE", "__CCE_AICORE__=310", "__NPU_ARCH__=3510", "__DAV_C310__"),
}
CORE_MACROS = {
    "aiv-910": ("__AIV__", "__DAV_VEC__", "__DAV_C220_VEC__"),
    "aic-910": ("__AIC__", "__DAV_CUBE__", "__DAV_C220_CUBE__"),
    "aiv-950": ("__AIV__", "__DAV_VEC__", "__DAV_C310_VEC__"),
    "aic-950": ("__AIC__", "__DAV_CUBE__", "__DAV_C310_CUBE__"),
}
# For each kind of generated code, the header that it is compiled against, and its flags.
TARGETS = {
    "control": ("control_flow.h", (*GENERATED_FLAGS, "-fbracket-depth=8192")),  # a 950's test for whole tiles is deep
    **{
        target: ("leaf.h", (*LEAF_FLAGS, *(f"-D{macro}" for macro in (*CHIP_MACROS[target[-3:]], *macros))))
        for target, macros in CORE_MACROS.items()
    },
}
LEAF_ENTRY = f'extern "C" void SYMBOL(const emulator::Call* call) {{ emulator::enter({translation.FUNCTION}, call); }}'
CONTROL_ENTRY = """extern "C" void SYMBOL(const emulator::Argument* arguments, int64_t count, emulator::Scheduler* to) {
  emulator::follow(npu::tile_fwk::ControlFlowEntry, arguments, count, to);
}"""


class Function(NamedTuple):
    library: Path
    symbol: str


class Binaries(NamedTuple):
    core: Path
    control_flow: Function
    leaves: dict[int, Function]


def _clang(compiler: str, *arguments: object, source: str = "") -> str:
    command = [compiler, *COMMON_FLAGS, *map(str, arguments)]
    done = toolchain.run_compiler(command, source=source)
    if done.returncode:
        errors = [line[:400] for line in done.stderr.splitlines() if "error" in line or "ld: " in line]
        details = "\n".join(errors[:8]) or done.stderr[-2000:]
        raise KernelError(f"{compiler} could not compile for the emulator:\n{details}")
    return done.stdout


def _link(compiler: str, source: str, library: Path, *flags: object) -> None:
    # -Bsymbolic keeps a library's own copies of inline functions, which differ between the kinds of core.
    _clang(compiler, *flags, "-shared", "-Wl,-Bsymbolic", "-o", library, "-x", "c++", "-", source=source)


def _contents(*folders: Path, pattern: str = "*") -> str:
    paths = [path for folder in folders for path in sorted(folder.rglob(pattern)) if path.is_file()]
    return toolchain.digest([(path.name, toolchain.digest(path.read_bytes())) for path in paths])


@functools.cache
def _host(compiler: str) -> str:
    """The compiler's own macros name its version and this CPU's instructions. A cache may be shared by machines."""
    return _clang(compiler, *CORE_FLAGS, "-dM", "-E", "-x", "c++", "-")


def _core(compiler: str) -> Path:
    def make(folder: Path) -> None:
        source = "".join(f'#include "{path}"\n' for path in sorted(headers.NATIVE.glob("*.cpp")))
        _link(compiler, source, folder / "core.so", *CORE_FLAGS)

    name = toolchain.digest(_host(compiler), CORE_FLAGS, _contents(headers.NATIVE))
    return cache.cached(f"emulator/core-{name}", make) / "core.so"


@functools.cache
def _headers_name(compiler: str, pto: Path, pypto: Path) -> str:
    ours = (
        Path(headers.__file__).read_bytes(),
        headers.INTRINSICS.read_bytes(),
        _contents(headers.NATIVE, pattern="*.h"),
    )
    return toolchain.digest(_host(compiler), TARGETS, ours, _contents(pto, pypto))


def _headers(compiler: str, pto: Path) -> Path:
    def make(folder: Path) -> None:
        print("pypto-moe: building the emulator (once, about ten seconds)", file=sys.stderr, flush=True)
        headers.write(pto, pypto, folder)

    pypto = releases.folder() / "lib/include"
    return cache.cached(f"emulator/headers-{_headers_name(compiler, pto, pypto)}", make)


def _target_flags(compiler: str, include: Path, target: str) -> list[object]:
    header, flags = TARGETS[target]
    flags += tuple(f"-I{include / folder}" for folder in headers.INCLUDE_PATH)

    def precompile(folder: Path) -> None:
        # Without time stamps, it stays valid in a cache that is restored.
        options = "-fpch-instantiate-templates", "-Xclang", "-fno-pch-timestamp"
        _clang(compiler, *flags, *options, "-x", "c++-header", include / header, "-o", folder / "header.pch")

    # It knows each header by its full path, so a cache that has moved needs another.
    precompiled = cache.cached(f"emulator/{include.name}-{target}-{toolchain.digest(include)}", precompile)
    return [*flags, "-include-pch", precompiled / "header.pch"]


def _compile(compiler: str, include: Path, target: str, sources: dict[int, str]) -> dict[int, Function]:
    """Each source defines SYMBOL. Those not yet cached are compiled together, since they share most templates."""
    folder = include.with_name(f"{include.name}-code")
    symbols = {number: f"{target.replace('-', '_')}_{toolchain.digest(source)}" for number, source in sources.items()}
    functions = {number: Function(folder / symbol / "code.so", symbol) for number, symbol in symbols.items()}
    new = {
        function: sources[number]
        for number, function in functions.items()
        if not files.is_whole(function.library.parent)
    }
    if new:
        text = "\n".join(
            source.replace("SYMBOL", function.symbol).replace(translation.FUNCTION, f"{function.symbol}_body")
            for function, source in new.items()
        )
        folder.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix="build-") as scratch:
            library = Path(scratch, "all.so")
            _link(compiler, text, library, *_target_flags(compiler, include, target), "-nostdlib++")
            for function in new:  # one file under the name of each function in it
                cache.cached(
                    f"emulator/{folder.name}/{function.symbol}", lambda draft: os.link(library, draft / "code.so")
                )
    return functions


@cache.writing()
def binaries(program: Program) -> Binaries:
    compiler, pto = requirements.clang(), requirements.header_folder()
    if not compiler or not pto:
        raise KernelError(requirements.missing())
    include = _headers(compiler, pto)
    sources: dict[str, dict[int, str]] = {target: {} for target in TARGETS}
    sources["control"][0] = f"{translation.without_comments(program.control_flow)}\n{CONTROL_ENTRY}"
    for number, leaf in program.leaves.items():
        sources[f"{leaf.core}-{program.chip}"][number] = f"{translation.translate(leaf)}\n{LEAF_ENTRY}"
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        compiled = {target: threads.submit(_compile, compiler, include, target, sources[target]) for target in TARGETS}
        core = threads.submit(_core, compiler)
    leaves = {number: function for target in CORE_MACROS for number, function in compiled[target].result().items()}
    return Binaries(core.result(), compiled["control"].result()[0], leaves)
