"""Runs a program on a launch's tensors."""

from pypto_moe.interfaces.cpu import pool
from pypto_moe.interfaces.cpu.emulator import build, image, inspection
from pypto_moe.interfaces.cpu.emulator.findings import FindingsError
from pypto_moe.interfaces.cpu.emulator.program import Program
from pypto_moe.interfaces.cpu.results import Emulated
from pypto_moe.interfaces.runtime.launch import KernelError, Launch


def run(program: Program, launch: Launch, nz: tuple[str, ...] = (), seed: int = 0) -> Emulated:
    """Write the launch's outputs, or none of them if anything is found.

    The program must be generated with the tensors in `nz` in that layout. `seed` picks the order of tasks.
    """
    findings = inspection.unbound_addresses(program) + inspection.shared_scatter_targets(program)
    packed, binaries = image.pack(launch, nz), build.binaries(program)
    try:
        emulation = pool.call(
            "emulate", program.chip, launch=packed.launch, image=packed, code=program, binaries=binaries, seed=seed
        )
    except KernelError as crash:
        if findings:  # an unbound address can point anywhere
            raise FindingsError(findings) from crash
        raise
    if findings or emulation.findings:
        raise FindingsError(findings + emulation.findings)
    image.unpack(launch, emulation.results)
    return emulation.statistics
