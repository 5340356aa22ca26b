"""`pypto-moe doctor`."""

import typer
from rich.console import Console

from pypto_moe.tools.common import flags
from pypto_moe.tools.doctor.findings import Finding, findings


def show(finding: Finding) -> None:
    console = Console(highlight=False, markup=False, soft_wrap=True)
    mark = "FIX" if finding.remedy else "--" if finding.is_absent else "ok"
    console.print(f"{mark:4}{finding.subject:13}{finding.state}", style="red" if finding.remedy else None)
    if finding.remedy:
        console.print(f"{'':17}{finding.remedy}")


def doctor(device: flags.Device = None) -> None:
    """Report what is installed, and how to mend what is wrong. "--" marks what is absent and not needed."""
    is_healthy = True
    for finding in findings(device):
        show(finding)
        is_healthy &= not finding.remedy
    if not is_healthy:
        raise typer.Exit(1)
