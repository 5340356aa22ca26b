"""What a user's code and scripts can name, as plain data."""

import ast
import inspect
from pathlib import Path

import typer

import pypto_moe
from pypto_moe.tools import cli


def parameters(function):
    """For each parameter, its name, its kind and its default, which is None if it has none."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def flags():
    """For each command and flag, whether it goes without a value, its default, and whether it is required."""
    return {
        f"{name} {flag}": [option.is_flag, option.default, option.required]
        for name, command in typer.main.get_command(cli.build_app()).commands.items()
        for option in command.params
        for flag in option.opts
    }


def strings_in_source():
    paths = [path for folder in Path(pypto_moe.__file__).parent.iterdir() for path in folder.glob("**/*.py")]
    nodes = (node for path in paths for node in ast.walk(ast.parse(path.read_text())))
    return {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
