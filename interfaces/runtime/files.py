"""Where pypto-moe keeps files, and how it writes them."""

import os
import tempfile
from pathlib import Path

import platformdirs


def cache_dir() -> Path:
    path = Path(os.environ.get("PYPTO_MOE_CACHE") or platformdirs.user_cache_dir("pypto-moe")).absolute()
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OSError(f"Cannot create the cache {path} ({error.strerror}). Set PYPTO_MOE_CACHE to a folder.") from error
    return path


def user_table_path() -> Path:
    return Path(os.environ.get("PYPTO_MOE_TABLE") or platformdirs.user_config_path("pypto-moe") / "tilings.json")


def write_atomically(path: Path, content: bytes) -> None:
    """Readers see the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as folder:
        draft = Path(folder, path.name)
        with draft.open("wb") as file:
            file.write(content)
            os.fsync(file.fileno())
        draft.replace(path)
