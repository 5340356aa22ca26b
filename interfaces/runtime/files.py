"""Where pypto-moe keeps files, and how it writes them."""

import contextlib
import functools
import json
import os
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import platformdirs

PROBE_BYTES = 64 * 1024  # a nearly full disk still takes a smaller file
MEND_CACHE = "Set PYPTO_MOE_CACHE to a folder that you can write and that has room."
SEAL = ".seal.json"
SEAL_FORMAT = 1


def cache_path() -> Path:
    return Path(os.environ.get("PYPTO_MOE_CACHE") or platformdirs.user_cache_dir("pypto-moe")).absolute()


def cache_dir() -> Path:
    """The cache, created if need be."""
    path = cache_path()
    path.mkdir(parents=True, exist_ok=True)
    return path


def user_table_path() -> Path:
    return Path(os.environ.get("PYPTO_MOE_TABLE") or platformdirs.user_config_path("pypto-moe") / "tilings.json")


@contextlib.contextmanager
def _draft(folder: Path, name: str, content: bytes) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=folder, prefix=".draft-") as scratch:
        draft = Path(scratch, name)
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        yield draft


def write_atomically(path: Path, content: bytes) -> None:
    """Readers see the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with _draft(path.parent, path.name, content) as draft:
        draft.replace(path)


@functools.lru_cache(maxsize=1 << 14)
def _read_checksum(path: str, *_stamp: int) -> int:
    with open(path, "rb") as file:
        return zlib.crc32(file.read())


def _checksum(path: str) -> int:
    """A process reads a file again only if it has been touched."""
    status = os.stat(path)
    return _read_checksum(path, status.st_ino, status.st_size, status.st_ctime_ns)


def seal(folder: Path) -> None:
    """Record the folder's files for `is_whole`. Python looks after its own byte code."""
    paths = [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    checksums = {str(path.relative_to(folder)): _checksum(str(path)) for path in paths}
    (folder / SEAL).write_text(json.dumps({"format": SEAL_FORMAT, "files": checksums}))


def is_whole(folder: Path) -> bool:
    """Whether every file is as it was when the folder was sealed."""
    try:
        record = json.loads((folder / SEAL).read_bytes())
        return record["format"] == SEAL_FORMAT and all(
            _checksum(f"{folder}/{name}") == checksum for name, checksum in record["files"].items()
        )
    except (OSError, ValueError, KeyError, TypeError):
        return False


def probe(folder: Path) -> None:
    """Raise OSError if the folder is full or read-only. Only a write can tell: root passes every permission check."""
    with tempfile.TemporaryFile(dir=folder) as file:
        file.write(bytes(PROBE_BYTES))


def require_writable(*paths: Path | None) -> None:
    """Try what `write_atomically` will do, so that a command fails before its work and not after. Leaves nothing."""
    for path in filter(None, paths):
        try:
            folder = next(parent for parent in path.absolute().parents if parent.exists())
            if path.is_dir() or not folder.is_dir():
                raise ValueError(f"cannot write the file {path}: it is a folder, or lies under a file")
            if path.exists() and os.statvfs(path).f_flag & os.ST_RDONLY:  # a single file can be a mount
                raise ValueError(f"cannot write the file {path}: it is mounted read-only")
            with _draft(folder, path.name, bytes(PROBE_BYTES)):
                pass
        except OSError as error:
            raise ValueError(f"cannot write the file {path} ({error.strerror}). Name another place.") from error
