"""Rules that only the chip enforces: PyPTO's CPU-side compile accepts programs that break them.

Each rule names its page under `docs/` in PyPTO's repository, at tag r0.2.0 unless it says otherwise.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from pypto_moe.interfaces.cpu.results import Access, Op, Trace
from pypto_moe.kernels.chips import Chip


class Program(NamedTuple):
    chip: Chip
    trace: Trace
    instructions: list[Op]


class Rule(NamedTuple):
    page: str
    check: Callable[[Program], Iterator[str]]


RULES: dict[str, Rule] = {}


def rule(page: str) -> Callable[[Callable[[Program], Iterator[str]]], None]:
    return lambda check: RULES.update({check.__name__.removeprefix("_"): Rule(page, check)})


def violations(program: Program) -> list[str]:
    found = (f"{name}: {text} (PyPTO docs/{page})" for name, (page, check) in RULES.items() for text in check(program))
    return list(dict.fromkeys(found))


def _named(ops: list[Op], *prefixes: str) -> Iterator[Op]:
    return (op for op in ops if op.opcode.startswith(prefixes) and op.opcode != "EXPAND")  # a copy, not an EXP


def _at(op: Op) -> str:
    return f"{op.opcode} at {op.where}" if op.where else op.opcode


BYTES = {"FP32": 4, "INT32": 4, "FP16": 2, "BF16": 2, "INT16": 2, "INT64": 8}  # any other type has one

CASTS = {
    "FP16": {"FP32", "INT32", "INT16", "INT8", "UINT8"},
    "BF16": {"FP32", "INT32"},
    "FP32": {"BF16", "FP16", "INT16", "INT32", "INT64"},
    "INT32": {"FP32", "FP16", "INT16", "INT64"},
    "INT16": {"FP32", "FP16"},
    "INT64": {"FP32", "INT32"},
    "INT8": {"FP16"},
    "UINT8": {"FP16"},
}
CASTS_OF_950 = {("FP32", "FP8E4M3"), ("FP8E4M3", "FP32")}  # from the same page at tag v9.1.0
SATURATION_ON = 0


@rule("api/operation/pypto-cast.md")
def _cast_path(program: Program) -> Iterator[str]:
    for op in _named(program.trace.ops, "CAST"):
        source, target = op.inputs[0].dtype, op.outputs[0].dtype
        if target not in CASTS.get(source, ()) and not (program.chip.has_fp8 and (source, target) in CASTS_OF_950):
            yield f"{_at(op)} goes from {source} to {target}, which the {program.chip} cannot do in one step"


@rule("api/datatype/SaturationMode.md")
def _saturation(program: Program) -> Iterator[str]:
    for op in _named(program.trace.ops, "CAST"):
        if op.outputs[0].dtype == "INT8" and op.attributes["satmode"] != SATURATION_ON:
            yield f"{_at(op)} wraps around on overflow"


FP32_ONLY = ("DIV", "EXP", "ABS", "ROWSUM", "ROWMAX", "ROWMIN", "TOPK", "CMP", "WHERE")
FP32_OR_INT32 = ("ADD", "SUB", "MUL", "MAX", "MIN")


@rule("api/operation/pypto-sum.md, pypto-topk.md and pypto-where.md")
def _vector_dtype(program: Program) -> Iterator[str]:
    """Those pages demand fp32. Other arithmetic is held to it too, since it would round at each step."""
    for op in _named(program.trace.ops, *FP32_ONLY, *FP32_OR_INT32):
        allowed = {"FP32", "BOOL"} if op.opcode.startswith(FP32_ONLY) else {"FP32", "INT32"}
        for dtype in {operand.dtype for operand in op.inputs} - allowed:
            yield f"{_at(op)} computes in {dtype}"


@rule("api/operation/pypto-add.md")
def _finite_scalar(program: Program) -> Iterator[str]:
    for op in program.trace.ops:
        scalar = op.attributes.get("SCALAR")
        if isinstance(scalar, dict) and (scalar["value"] is None or not math.isfinite(scalar["value"])):
            yield f"{_at(op)} has an infinite or NaN scalar"


ACCUMULATORS = {"INT8": {"INT32"}, "FP16": {"FP16", "FP32"}, "BF16": {"BF16", "FP32"}, "FP32": {"FP32"}}
ACCUMULATORS_OF_950 = {**ACCUMULATORS, "FP8E4M3": {"FP16", "BF16", "FP32"}}


@rule("api/operation/pypto-matmul.md")
def _matmul_dtype(program: Program) -> Iterator[str]:
    accumulators = ACCUMULATORS_OF_950 if program.chip.has_fp8 else ACCUMULATORS
    for op in _named(program.trace.ops, "A_MUL"):
        operand, result = op.inputs[0].dtype, op.outputs[0].dtype
        if result not in accumulators.get(operand, ()):
            yield f"{_at(op)} multiplies {operand} into {result}, which the {program.chip} cannot"


@rule("api/operation/pypto-matmul.md")
def _nz_operand(program: Program) -> Iterator[str]:
    for op in program.trace.ops:
        for operand in (operand for operand in op.inputs if operand.is_nz):
            rows, columns = operand.shape[-2:]
            if not op.opcode.startswith(("A_MUL", "VIEW", "RESHAPE", "ASSEMBLE", "CALL")):
                yield f"{_at(op)} reads an NZ tensor, which only a matmul can"
            elif op.opcode.startswith("A_MUL") and (rows % 16 or columns * BYTES.get(operand.dtype, 1) % 32):
                yield f"{_at(op)} has a {rows} x {columns} NZ operand, not a multiple of 16 rows and 32 bytes"


@rule("api/operation/pypto-topk.md")
def _topk_limits(program: Program) -> Iterator[str]:
    for op in _named(program.trace.ops, "TOPK"):
        shape = op.inputs[0].shape
        if op.attributes["axis"] != len(shape) - 1 or op.attributes["kvalue"] > shape[-1]:
            yield f"{_at(op)} must take at most the whole of the last axis"
        if op.tile[-1] * 4 >= 22 * 1024 or op.attributes["kvalue"] > op.tile[-1]:
            yield f"{_at(op)} has a tile {op.tile[-1]} wide, which must hold k and stay under 22 KB"


@rule("api/operation/pypto-amax.md and pypto-sum.md")
def _reduction_limits(program: Program) -> Iterator[str]:
    for op in _named(program.instructions, "ROWSUM", "ROWMAX", "ROWMIN"):
        shape = op.inputs[0].shape
        if math.prod(shape) * 4 > 64 * 1024 or shape[-2] > 255:
            yield f"{_at(op)} reduces a tile of {list(shape)}, beyond 64 KB or 255 rows"


@rule("tutorials/appendix/faq.md")
def _tile_alignment(program: Program) -> Iterator[str]:
    for op in _named(program.trace.ops, "CAST", *FP32_ONLY, *FP32_OR_INT32):
        narrowest = min(BYTES.get(operand.dtype, 1) for operand in (*op.inputs, *op.outputs))
        # Where PyPTO makes two casts of one, only the second has a recorded tile.
        if op.tile and op.tile[-1] < op.inputs[0].shape[-1] and op.tile[-1] * narrowest % 32:
            yield f"{_at(op)} has a tile {op.tile[-1]} wide, which is no multiple of 32 bytes"


def _describe(access: Access) -> str:
    return f"{list(access.size)} at {list(access.offset)} of {access.tensor or 'a tensor'} {list(access.extent)}"


@rule("api/operation/pypto-view.md and pypto-assemble.md")
def _in_range(program: Program) -> Iterator[str]:
    for access in program.trace.accesses:
        spans = zip(access.offset, access.size, access.extent, strict=True)
        if 0 not in access.size and any(first < 0 or first + size > extent for first, size, extent in spans):
            yield f"{'writes' if access.is_write else 'reads'} {_describe(access)}"


@rule("tutorials/appendix/issue.md")
def _scratch_written(program: Program) -> Iterator[str]:
    """The interpreter reads unwritten scratch as zeros. The chip reads whatever the workspace held."""
    accesses = program.trace.accesses
    names = {access.tensor for access in accesses if access.is_write} - {"", *program.trace.arguments}
    scratch = {access.tensor: access.extent for access in accesses if not access.is_write and access.tensor in names}
    written = {name: np.zeros(extent, dtype=bool) for name, extent in scratch.items()}
    for access in (access for access in accesses if access.tensor in written):
        region = written[access.tensor][tuple(slice(o, o + s) for o, s in zip(access.offset, access.size, strict=True))]
        if access.is_write:
            region[...] = True
        elif not region.all():
            yield f"reads {_describe(access)} before it is written"


@rule("api/operation/pypto-cumsum.md")
def _own_cumsum_input(program: Program) -> Iterator[str]:
    """The page does not say so, but from 9.1 the generated code overwrites the input."""
    readers = Counter(operand.number for op in program.trace.ops for operand in op.inputs)
    for op in _named(program.trace.ops, "CUM_SUM"):
        if readers[op.inputs[0].number] > 1:
            yield f"{_at(op)} overwrites its input, which is also read elsewhere"


@rule("api/operation/pypto-cumsum.md")
def _whole_cumsum(program: Program) -> Iterator[str]:
    """The page does not say so, but the carry from one tile of a single column to the next gets the wrong shape."""
    for op in _named(program.trace.ops, "CUM_SUM"):
        *_, rows, columns = 1, *op.inputs[0].shape
        if columns == 1 and op.tile and rows > op.tile[0]:
            yield f"{_at(op)} cuts a single column into tiles"


@rule("api/operation/pypto-assemble.md")
def _stored_offset(program: Program) -> Iterator[str]:
    """The page does not say so, but the first rows of a matmul's result, stored on their own, lose their offset."""
    products = {operand.number for op in _named(program.trace.ops, "A_MUL") for operand in op.outputs}
    parts = {op.outputs[0].number for op in _named(program.trace.ops, "VIEW") if op.inputs[0].number in products}
    for op in _named(program.trace.ops, "ASSEMBLE"):
        if op.inputs[0].number in parts:
            yield f"{_at(op)} stores a part of a matmul's result as it is"


@rule("api/operation/pypto-view.md")
def _stored_valid_shape(program: Program) -> Iterator[str]:
    """The page does not say so, but once a padded view is stored as it is, its readers can lose the valid shape."""
    readers = Counter(operand.number for op in program.trace.ops for operand in op.inputs)
    per_token = {op.inputs[0].number for op in _named(program.trace.ops, "ASSEMBLE") if -1 in op.outputs[0].shape}
    copies = _named(program.trace.ops, "REGISTER_COPY")  # PyPTO puts one between a view and its store
    stored = {op.inputs[0].number for op in copies if op.outputs[0].number in per_token}
    for op in _named(program.trace.ops, "VIEW"):
        whole, view = op.inputs[0], op.outputs[0]
        if view.is_partial and not whole.is_partial and view.number in stored and readers[view.number] > 1:
            yield f"{_at(op)} is padded, and is stored as it is beside another use"


@rule("api/operation/pypto-view.md")
def _paired_extremes(program: Program) -> Iterator[str]:
    """The page does not say so, but from 9.1 a min or max in a valid shape keeps only its first two operands."""
    for op in program.trace.ops:
        if (count := max((operand.most_compared for operand in op.outputs), default=0)) > 2:
            yield f"{_at(op)} has a valid shape that takes the min or max of {count} values"
