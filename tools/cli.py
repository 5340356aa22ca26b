"""The `pypto-moe` command.

A command imports torch only once it runs, so `--help` is quick, and `doctor` starts even where torch cannot.
"""

import contextlib
import logging
import os
import signal
import sys
from typing import Annotated

import psutil
import typer

from pypto_moe.interfaces.runtime.environment import installed
from pypto_moe.interfaces.runtime.log import logger
from pypto_moe.tools.bench.command import bench
from pypto_moe.tools.doctor.command import doctor
from pypto_moe.tools.run.command import run
from pypto_moe.tools.tune.command import tune
from pypto_moe.tools.verify.command import verify


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"pypto-moe {installed('pypto-moe')}")
        raise typer.Exit


def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    logger.handlers = [logging.StreamHandler()]
    logger.setLevel(logging.INFO)  # shows each compile for an NPU


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="MoE kernels for Ascend NPUs.", no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
    )
    app.callback()(_options)
    for command in (run, verify, bench, tune, doctor):
        app.command()(command)
    return app


def _end_with_descendants(number: int, _: object) -> None:
    """SIGTERM reaches one process, and the compilers and trials that it started would go on."""
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            process.terminate()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def main() -> None:
    # Otherwise `import torch` fails where torch_npu is installed without CANN. We import torch_npu when we need it.
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    previous = signal.signal(signal.SIGTERM, _end_with_descendants)
    try:
        build_app()()
    except (ValueError, OSError, RuntimeError) as error:
        if os.environ.get("PYPTO_MOE_VERBOSE"):
            raise
        print(f"pypto-moe: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, RuntimeError) else 2)
    finally:
        signal.signal(signal.SIGTERM, previous)


if __name__ == "__main__":
    main()
