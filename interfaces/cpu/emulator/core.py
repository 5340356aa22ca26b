"""The native code's structures and entry points, for ctypes."""

import ctypes
from collections.abc import Sequence
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_int, c_int64, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from pypto_moe.interfaces.cpu.emulator.build import Function
from pypto_moe.kernels.chips import Chip

Reporter = CFUNCTYPE(None, c_char_p, c_int, c_char_p, c_int64)
RunTrip = CFUNCTYPE(c_bool, c_uint64)
RenewSlot = CFUNCTYPE(None, c_uint64)


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Call(ctypes.Structure):
    _fields_ = _fields(c_void_p, "attributes expressions locations addresses workspace stack")


class Tensor(ctypes.Structure):
    _fields_ = (*_fields(c_int64, "address size readable"), ("name", c_char_p))


class Output(ctypes.Structure):
    _fields_ = _fields(c_int64, "address size row_length first_written end_written")


class Statistics(ctypes.Structure):
    _fields_ = _fields(c_int64, "empty_copies empty_vector_instructions")


class Argument(ctypes.Structure):
    _fields_ = (*_fields(c_int64, "address rank"), ("shape", POINTER(c_int64)))


class Scheduler(ctypes.Structure):
    _fields_ = (("expressions", c_void_p), ("run_trip", RunTrip), ("renew_slot", RenewSlot))


def array(kind: Any, values: Sequence[Any]) -> Any:
    return (kind * len(values))(*values)


def load(library: Path, chip: Chip) -> ctypes.CDLL:
    """Once for each process, and before any generated code, which links to it."""
    core = ctypes.CDLL(str(library), mode=ctypes.RTLD_GLOBAL)
    core.emulator_start.argtypes, core.emulator_start.restype = (c_bool,), c_bool
    core.emulator_start_launch.argtypes = Reporter, c_int64, c_int64, POINTER(Output), c_int64
    core.emulator_start_launch.restype = POINTER(Statistics)
    core.emulator_run_task.argtypes = c_void_p, POINTER(Call), POINTER(Tensor), POINTER(c_int64), c_int64
    core.emulator_run_task.restype = c_bool
    if not core.emulator_start(chip.is_950):
        raise RuntimeError("the addresses of the emulator's buffers (native/core.h) are taken in this process")
    return core


def find(function: Function) -> Any:
    return ctypes.CDLL(str(function.library))[function.symbol]
