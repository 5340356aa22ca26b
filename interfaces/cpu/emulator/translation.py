"""Turns a leaf's C++ into a host function, in a form that is the same whenever PyPTO generates that leaf."""

import re

from pypto_moe.interfaces.cpu.emulator.program import Leaf

FUNCTION = "emulated_leaf"
ALIAS = re.compile(r"using (\w+TileTensor\w+) = (.*);")
TILE = re.compile(r"\w+TileTensor\w+ (\w+Tensor_\d+)\(.*")
NUMBERED_NAME = re.compile(r"\b(\w+Tensor|sym)_\d+")
STATEMENT = re.compile(r"\s*(T[A-Za-z:]+\w*[<(]|set_flag|wait_flag)")
IN_A_LOOP = "low2DimInLoop"  # for a 950, an op on three or more axes becomes a loop with such tiles


def without_comments(source: str) -> str:
    """PyPTO's comments hold paths and hashes, which would make equal code look different."""
    return re.sub(r"(?m) *//.*$|/\*.*?\*/", "", source)


def _for_host(source: str) -> str:
    source = re.sub(r"(?m)^#.*$", "", without_comments(source))
    source = re.sub(r'extern "C" \[aicore\] void \w+', f"static void {FUNCTION}", source)
    # On the chip every buffer starts at address 0. Here get_imm() points into UB, so the other buffers are moved.
    return re.sub(r"(\*\s*(L1|L0A|L0B|L0C)_S\w+ = \([^)]*\))get_imm\((\w+)\)", r"\1(emulator::\2_BASE + \3)", source)


def _located(number: int, line: str) -> str:
    return f"emulator::line = {number}; {line}" if STATEMENT.match(line) else line


def _in_fixed_order(lines: list[str]) -> list[str]:
    """PyPTO numbers tiles and types, and orders their declarations, differently in each run.

    That would defeat the cache, so each tile is declared just before its first use, with its type spelled out.
    """
    if any(IN_A_LOOP in line for line in lines):  # a declaration must not move into a loop, so all stay
        return [_located(number, line) for number, line in enumerate(lines, 1)]
    types = {alias[1]: alias[2] for alias in map(ALIAS.fullmatch, lines) if alias}
    undeclared = {tile[1]: tile[0] for tile in map(TILE.fullmatch, lines) if tile}
    ordered = []
    for number, line in enumerate(lines, 1):
        if ALIAS.fullmatch(line) or TILE.fullmatch(line):
            continue
        for name in re.findall(r"\w+Tensor_\d+", line):
            if name in undeclared:
                alias, rest = undeclared.pop(name).split(" ", 1)
                ordered.append(f"{types[alias]} {rest}")
        ordered.append(_located(number, line))
    return ordered


def translate(leaf: Leaf) -> str:
    """A function named FUNCTION, which tells the core the line of the leaf that each instruction is on."""
    text = "\n".join(_in_fixed_order(_for_host(leaf.source).split("\n")))
    numbers: dict[str, int] = {}
    return NUMBERED_NAME.sub(lambda name: f"{name[1]}_{numbers.setdefault(name[0], len(numbers))}", text)
