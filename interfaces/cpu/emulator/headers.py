"""Makes the headers of PyPTO and of pto-isa fit a host compiler. The copies exist only in the cache."""

import re
from pathlib import Path

NATIVE = Path(__file__).resolve().parent / "native"
INTRINSICS = NATIVE / "intrinsics.txt"
INCLUDE_PATH = (".", "pypto", "pypto/tilefwk", "pypto/tileop", "pypto/tileop/arch32")
# A qualifier of functions, and a template that is specialised on an address space, which means nothing here.
FOR_THE_CHIP_ALONE = re.compile(rb"\[ *(host, *)?aicore *\]|template <\w+ T>\s*struct \w+<__gm__ T> \{[^}]*\};")
ROUNDINGS = {"r": "EVEN", "a": "AWAY", "f": "FLOOR", "c": "CEILING", "z": "TRUNCATE", "o": "ODD"}


def _read(folder: Path, prefix: str) -> dict[str, bytes]:
    return {f"{prefix}/{path.relative_to(folder)}": path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def _declarations(headers: bytes) -> str:
    """The conversions that the headers call, and for every intrinsic an overload that fails with its name."""
    conversions = sorted({name.decode() for name in re.findall(rb"\bvconv_[a-z]+\d+2[a-z]+\d+[a-z]?\b", headers)})
    lines = [
        f"EMULATOR_CONVERSION({name}, {ROUNDINGS.get(name[-1], 'EVEN')})"
        for name in conversions
        if not re.search("s4|s64", name)  # the core has neither type
    ]
    listed = re.sub(r"#.*", "", INTRINSICS.read_text()).split()
    return "\n".join(lines + [f"EMULATOR_FALLBACK({name})" for name in listed + conversions])


def _absent_from_pto(pto: bytes, pypto: bytes) -> str:
    """PyPTO's headers may name instructions and enumerations that another release of the pto headers lacks."""
    known = set(re.findall(rb"\w+", pto + b" ".join(re.findall(rb"enum class \w+", pypto))))
    members: dict[str, set[str]] = {}
    for name, member in re.findall(rb"\bpto::(\w+)(?:::(\w+)|\()", pypto):
        if name not in known:
            members.setdefault(name.decode(), set()).add(member.decode())
    lines = (
        f"EMULATOR_FALLBACK({name})" if "" in names else f"enum class {name} {{ {', '.join(sorted(names))} }};"
        for name, names in sorted(members.items())
    )
    return "\nnamespace pto {\n" + "\n".join(lines) + "\n}"


def write(pto_headers: Path, pypto_headers: Path, folder: Path) -> None:
    pto, pypto = _read(pto_headers, "pto"), _read(pypto_headers, "pypto")
    # PyPTO 0.2.0 names this convolution instruction in every kernel. Later pto headers renamed it.
    if not any(b"TSETFMATRIX(" in content for content in pto.values()):
        pypto = {name: content.replace(b"pto::TSETFMATRIX", b"pto::SETFMATRIX") for name, content in pypto.items()}
    absent = _absent_from_pto(b"\n".join(pto.values()), b"\n".join(pypto.values()))
    files = {name: FOR_THE_CHIP_ALONE.sub(b"", content) for name, content in (pto | pypto).items()}
    files["declared_intrinsics.h"] = (_declarations(b"\n".join(files.values())) + absent).encode()
    files |= {path.name: path.read_bytes() for path in NATIVE.glob("*.h")}
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
