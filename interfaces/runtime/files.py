"""Where pypto-moe keeps files, and how it writes them."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import platformdirs

PROBE_BYTES = 64 * 1024  # a nearly full disk still takes a smaller file


def cache_dir() -> Path:
    path = Path(os.environ.get("PYPTO_MOE_CACHE") or platformdirs.user_cache_dir("pypto-moe")).absolute()
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OSError(f"Cannot create the cache {path} ({error.strerror}). Set PYPTO_MOE_CACHE to a folder.") from error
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
