"""The `pypto-moe` command."""

import os
import sys

import typer

from pypto_moe.tools.doctor.command import doctor


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="MoE kernels for Ascend NPUs.", no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
    )
    app.callback()(lambda: None)
    if sys.argv[1:2] != ["doctor"]:  # doctor must start even if torch cannot
        from pypto_moe.tools.bench import command as bench
        from pypto_moe.tools.run import command as run
        from pypto_moe.tools.tune import command as tune
        from pypto_moe.tools.verify import command as verify

        for command in (run.run, verify.verify, bench.bench, tune.tune):
            app.command()(command)
    app.command()(doctor)
    return app


def main() -> None:
    # Otherwise `import torch` fails where torch_npu is installed without CANN. We import torch_npu when we need it.
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    try:
        build_app()()
    except (ValueError, OSError, RuntimeError) as error:
        if os.environ.get("PYPTO_MOE_VERBOSE"):
            raise
        print(f"pypto-moe: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, RuntimeError) else 2)


if __name__ == "__main__":
    main()
