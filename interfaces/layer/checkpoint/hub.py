"""A model's files, in a local folder or on the Hugging Face hub, from which each is fetched when it is needed."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path

from pypto_moe.interfaces.layer.checkpoint.tensor_files import INDEX

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
CHANGE_THE_WEIGHTS = ("quant_model_description*.json", "adapter_model.*")
# In the order in which `locate_tensors` looks for them.
WEIGHT_FILES = (f"model{INDEX}", "model.safetensors", f"*{INDEX}", "*.safetensors")


def is_hub_id(name: str | os.PathLike[str]) -> bool:
    """A `Path` is always local, and so is a name that exists here."""
    if not isinstance(name, str) or name.endswith(".json") or os.path.lexists(name):
        return False
    return HUB_ID.fullmatch(name) is not None


def download(hub_id: str, *patterns: str, revision: str | None = None) -> Path:
    """The model's folder in huggingface_hub's cache, with `config.json` and the files that match."""
    from huggingface_hub import snapshot_download  # slow to import

    try:
        return Path(snapshot_download(hub_id, revision=revision, allow_patterns=["config.json", *patterns]))
    except (OSError, ValueError) as error:
        raise FileNotFoundError(
            f"{hub_id} is no local path, and fetching {', '.join(patterns) or 'config.json'} of that model from the "
            f"Hugging Face hub failed: {' '.join(str(error).split())}"
        ) from error


class Repository:
    """`folder` holds `config.json` from the start. A local folder has nothing to fetch."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self._hub_id = str(name) if is_hub_id(name) else None
        self.folder = download(self._hub_id) if self._hub_id else Path(name).expanduser()
        self.name = self._hub_id or str(self.folder)
        if not self.folder.is_dir():
            raise FileNotFoundError(
                f"a checkpoint must be a local folder or a hub id such as org/name, and {name} is none of these"
            )

    def _fetch(self, *patterns: str) -> None:
        if self._hub_id:
            download(self._hub_id, *patterns, revision=self.folder.name)  # the cache names a folder by its commit

    def fetch(self, paths: Iterable[Path]) -> None:
        self._fetch(*(glob.escape(path.relative_to(self.folder).as_posix()) for path in sorted(set(paths))))

    def fetch_listing(self, chosen: object) -> object:
        """Fetches the index, or the weights if they have none. Takes and returns the `chosen` of `locate_tensors`."""
        if not self._hub_id:
            return chosen
        for pattern in [glob.escape(str(chosen))] if chosen else WEIGHT_FILES:
            self._fetch(pattern, *CHANGE_THE_WEIGHTS)
            if found := list(self.folder.glob(pattern)):
                # Unless it is chosen, an index whose shards are not here yet would be taken for a leftover.
                return chosen or (found[0].name if len(found) == 1 else None)
        return chosen
