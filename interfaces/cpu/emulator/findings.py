"""What the emulator and the inspection of generated code report."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass

from pypto_moe.interfaces.runtime.launch import KernelError


class Kind(str, enum.Enum):
    """docs/emulator.md describes each. native/report.h spells those that the core reports."""

    UNBOUND_ADDRESS = "unbound address"
    SHARED_SCATTER_TARGET = "shared scatter target"
    FLAG_COLLISION = "flag collision"
    RACE = "race"
    READ_OUT_OF_BOUNDS = "read out of bounds"
    WRITE_OUT_OF_BOUNDS = "write out of bounds"
    HEADER_ASSERT = "failed header assert"
    FAULT = "fault"
    EMPTY_INSTRUCTION = "empty instruction"
    SUSPECT = "suspect"
    NOT_EMULATED = "not emulated"


@dataclass(frozen=True)
class Finding:
    kind: Kind
    kernel: str
    message: str
    where: str  # in the generated C++, as "path:line"
    excess: int = 0  # for an access out of bounds, the most bytes by which it ran past the end

    def __str__(self) -> str:
        excess = f", by up to {self.excess:,} bytes" if self.excess else ""
        return f"{self.kind.value} in {self.kernel}: {self.message}{excess} ({self.where})"


class FindingsError(KernelError):
    """The code that PyPTO generated is not safe to run on a chip."""

    def __init__(self, findings: Iterable[Finding]) -> None:
        self.findings = tuple(findings)
        super().__init__(self.findings)  # so that it can be pickled

    def __str__(self) -> str:
        return "\n".join(map(str, self.findings))
