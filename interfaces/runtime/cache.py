"""Builds that are kept in the cache, and what a call says when the cache cannot be written."""

import contextlib
import errno
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock

from pypto_moe.interfaces.runtime import files
from pypto_moe.interfaces.runtime.launch import KernelError

NO_ROOM = tuple(map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EROFS)))


class CacheError(KernelError):
    """The cache is at fault, and not the kernel."""


def _write_fault(error: Exception) -> str | None:
    try:
        files.probe(files.cache_dir())
    except OSError as fault:
        return fault.strerror
    if isinstance(error, PermissionError) and str(error.filename).startswith(str(files.cache_path())):
        return error.strerror  # a part of it belongs to another user
    # A compiler removes what it could not finish, which leaves room for the probe.
    return next((cause for cause in NO_ROOM if cause in str(error)), None)


@contextlib.contextmanager
def writing() -> Iterator[None]:
    """Blame the cache for a failure if it is full or read-only, which torch and PyPTO report as something else."""
    try:
        yield
    except CacheError:
        raise
    except (OSError, RuntimeError) as error:
        if cause := _write_fault(error):
            raise CacheError(f"Cannot write to the cache {files.cache_path()} ({cause}). {files.MEND_CACHE}") from error
        raise


def cached(name: str, make: Callable[[Path], None]) -> Path:
    """A folder in the cache that `make` fills, again if it has been damaged.

    It appears whole or not at all, however many processes ask.
    """
    folder = files.cache_path() / name
    if not files.is_whole(folder):
        with writing():
            folder.parent.mkdir(parents=True, exist_ok=True)
            files.probe(folder.parent)  # FileLock can wait for ever for a file that it cannot create
            with FileLock(f"{folder}.lock"):
                if not files.is_whole(folder):
                    _build(folder, make)
    return folder


def _build(folder: Path, make: Callable[[Path], None]) -> None:
    scratch = folder.with_name(f"build-{folder.name}")
    shutil.rmtree(scratch, ignore_errors=True)  # of a build that was killed
    draft = scratch / folder.name
    try:
        with writing():  # before the draft goes and leaves room
            draft.mkdir(parents=True)
            make(draft)
            files.probe(draft)  # on a full disk, PyPTO cuts its files short without a word
            files.seal(draft)
            with contextlib.suppress(FileNotFoundError):
                folder.rename(scratch / "damaged")
            draft.rename(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
