"""Tuning tables: JSON files of the best known tiling for each chip and problem."""

import dataclasses
import itertools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pypto_moe.kernels.chips import CHIPS, Chip
from pypto_moe.kernels.sizes import ALIGNMENT
from pypto_moe.kernels.specs import ACTIVATIONS, Format, require_member
from pypto_moe.kernels.tiling.migration import FORMAT, entries_of
from pypto_moe.kernels.tiling.problem import GateOperands, Operands, Problem
from pypto_moe.kernels.tiling.space import default_tiling

SHIPPED = Path(__file__).parent / "tables"
MULTIPLES = {"n": 16, "k": ALIGNMENT}  # of a cube tile. For other sizes, PyPTO only says "tile shape not set"
_EXPERTS = [(None, None), *itertools.product({format.tiled_as for format in Format}, ACTIVATIONS)]
_GROUPED = [Operands(format=format) for format in (Format.W8A8, Format.W4A8)]
_ALL = [*(Operands(gate, *expert) for gate in (None, *GateOperands) for expert in _EXPERTS), *_GROUPED]
OPERANDS = {str(operands): operands for operands in _ALL}


class TableError(ValueError):
    """A tuning table cannot be used."""


class Scheduling(NamedTuple):
    """Options of PyPTO, by its names, that only a chip can time. None leaves the kernel's own."""

    device_sched_mode: int | None = None
    stitch_function_max_num: int | None = None
    launch_early_mode: int | None = None  # these two came with CANN 9.1
    launch_sched_aicpu_num: int | None = None
    auto_mix_partition: int | None = None  # from 9.1, for a 950. It is an option of PyPTO's passes
    none_cacheable: int | None = None  # from 9.1. It is a policy of the weights, which keeps them out of the L2 cache

    def options(self) -> dict[str, int]:
        return {name: value for name, value in self._asdict().items() if value is not None}


SCHEDULING_RANGES = {
    "device_sched_mode": range(4),
    "stitch_function_max_num": range(1, 1025),
    "launch_early_mode": range(3),
    "launch_sched_aicpu_num": range(1, 8),
    "auto_mix_partition": range(2),
    "none_cacheable": range(2),
}
NEVER_EARLY = 2


@dataclass(frozen=True)
class Entry:
    tiling: Any
    cycles: int
    error: float  # worst row's relative error against the reference
    source: str  # "cost_model" or "device"
    pypto: str
    scheduling: Scheduling = dataclasses.field(default_factory=Scheduling)


Table = dict[tuple[Chip, Problem], Entry]


def tiling_from_json(stored: dict[str, Any], like: Any, prefix: str = "") -> Any:
    """A tiling of the same class as `like`.

    A table may be older than a field. That field then takes its class's default, or else its value in `like`.
    """
    names = list(vars(like))
    if not isinstance(stored, dict) or not stored:
        raise ValueError(f"{prefix.rstrip('.') or 'tiling'} must have the fields {names}, got {stored!r}")
    values = {f.name: getattr(like, f.name) for f in dataclasses.fields(like) if f.default is dataclasses.MISSING}
    for name, value in stored.items():
        if name not in names:
            raise ValueError(f"{prefix}{name} is none of the fields {names}")
        if dataclasses.is_dataclass(getattr(like, name)):
            value = tiling_from_json(value, getattr(like, name), f"{prefix}{name}.")
        elif type(value) is not int or value < 1:
            raise ValueError(f"{prefix}{name} must be a positive integer, got {value!r}")
        elif value % MULTIPLES.get(name, 1):
            raise ValueError(f"{prefix}{name} must be a multiple of {MULTIPLES[name]}, got {value}")
        values[name] = value
    return type(like)(**values)


def _scheduling_from_json(options: dict[str, Any]) -> Scheduling:
    for name, value in dict(options).items():
        allowed = SCHEDULING_RANGES[name]
        if type(value) is not int or value not in allowed:
            raise ValueError(f"{name} must be an integer from {allowed[0]} to {allowed[-1]}, got {value!r}")
    return Scheduling(**options)


def _problem_from_json(operands: str = "", **fields: Any) -> Problem:
    return Problem(**fields, operands=OPERANDS[operands])


def _entry_to_json(entry: Entry) -> dict[str, Any]:
    fields: dict[str, Any] = vars(entry) | {"tiling": dataclasses.asdict(entry.tiling)}
    options = fields.pop("scheduling").options()
    return fields | {"scheduling": options} if options else fields


def read_table(path: Path) -> Table:
    place = ""
    try:
        table = {}
        for number, row in enumerate(entries_of(json.loads(path.read_bytes())), 1):
            place = f"in entry {number}, "
            require_member("soc", row["soc"], CHIPS)
            chip, problem = CHIPS[row["soc"]], _problem_from_json(**row["problem"])
            place = f"in entry {number} ({problem} on the {chip}), "
            tiling = tiling_from_json(row["tiling"], default_tiling(chip, problem))
            scheduling = _scheduling_from_json(row.get("scheduling", {}))
            entry = Entry(tiling, row["cycles"], row["error"], row["source"], row["pypto"], scheduling)
            table[chip, problem] = entry
        return table
    except (OSError, ValueError, TypeError, KeyError, ZeroDivisionError) as error:
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
        raise TableError(
            f"Cannot use the tuning table {path}: {place}{cause}. Mend it, or remove it and tune again."
        ) from error


def table_text(table: Table) -> str:
    """The table as JSON with one entry to a line, so that changes diff well."""
    spelled = [(chip.name, (*problem[:-1], str(problem.operands)), entry) for (chip, problem), entry in table.items()]
    rows = [
        json.dumps({"soc": soc, "problem": dict(zip(Problem._fields, problem, strict=True)), **_entry_to_json(entry)})
        for soc, problem, entry in sorted(spelled, key=lambda row: (row[0], row[1][2:], row[1]))
    ]
    return f'{{"format": {FORMAT}, "entries": [\n' + ",\n".join(rows) + "\n]}\n"
