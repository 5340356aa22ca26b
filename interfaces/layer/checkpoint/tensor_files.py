"""Which of a folder's safetensors files count, and which tensors they hold. Nothing is unpickled."""

import contextlib
import re
from pathlib import Path, PurePosixPath
from typing import Any

from safetensors import SafetensorError, safe_open

from pypto_moe.interfaces.layer.checkpoint.config import read_json

Homes = dict[str, Path]  # the file of each tensor

INDEX = ".safetensors.index.json"
SHARD = re.compile(r"-\d+-of-\d+\.")


def open_file(path: Path) -> Any:
    if not path.is_file():
        raise FileNotFoundError(f"the shard {path} is missing")
    try:
        return safe_open(path, framework="pt")
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated or is no safetensors file: {error}") from None


def _contents(path: Path) -> Homes:
    return dict.fromkeys(open_file(path).keys(), path)


def _visible(folder: Path, pattern: str) -> list[Path]:
    """Links to one file count once."""
    paths = sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))
    return list({path.resolve(): path for path in paths}.values())


def _inside(named_by: Path, name: str) -> Path:
    if (path := PurePosixPath(name)).is_absolute() or ".." in path.parts:
        raise ValueError(f"{named_by} must name files inside its folder, got {name}")
    return named_by.parent / path


def _from_index(index: Path) -> Homes:
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
        raise ValueError(f"{index} must have a weight_map from tensor names to file names")
    files = {shard: _inside(index, shard) for shard in set(shards.values())}
    return {name: files[shard] for name, shard in shards.items()}


def _from_indices(indices: list[Path]) -> Homes | None:
    """An index is a leftover if none of its shards is there."""
    maps = {index.name: _from_index(index) for index in indices if index.exists()}
    live = {name: homes for name, homes in maps.items() if any(path.exists() for path in set(homes.values()))}
    first = next(iter(live.values()), None)
    if any(homes != first for homes in live.values()):
        raise ValueError(f"{' and '.join(live)} in {indices[0].parent} disagree, and no model{INDEX} says which counts")
    return first


def _with_side_files(main: Path) -> Homes:
    """vLLM also reads the files beside `main`. Old shards, other copies of the model and broken files are leftovers."""
    homes = _contents(main)
    for path in _visible(main.parent, "*.safetensors"):
        with contextlib.suppress(ValueError, OSError):
            if not SHARD.search(path.name) and homes.keys().isdisjoint(side := _contents(path)):
                homes |= side
    return homes


def _from_files(paths: list[Path]) -> Homes:
    homes: Homes = {}
    for path in paths:
        for name in _contents(path):
            if homes.setdefault(name, path) != path:
                raise ValueError(f"{name} is in both {homes[name]} and {path.name}, and no index says which counts")
    return homes


def locate_tensors(folder: Path, chosen: object = None) -> Homes:
    """`chosen` is the `transformers_weights` of `config.json`."""
    if chosen:
        path = _inside(folder / "config.json", str(chosen))
        return _from_index(path) if path.name.endswith(INDEX) else _contents(path)
    if homes := _from_indices([folder / f"model{INDEX}"]):
        return homes
    if (single := folder / "model.safetensors").exists():
        return _with_side_files(single)
    if homes := _from_indices(_visible(folder, f"*{INDEX}")):
        return homes
    if not (paths := _visible(folder, "*.safetensors")):
        raise FileNotFoundError(f"{folder} has no .safetensors file. Pickled weights (.bin, .pt) are never loaded.")
    return _from_files(paths)


def left_over(folder: Path, homes: Homes) -> Homes:
    """The tensors in those of the folder's files that do not count."""
    counted = {path.resolve() for path in set(homes.values())}
    found: Homes = {}
    for path in _visible(folder, "*.safetensors"):
        with contextlib.suppress(ValueError, OSError):
            found |= {} if path.resolve() in counted else _contents(path)
    return found


def as_held(listed: Homes) -> Homes:
    """Corrects part of an index by what its files hold, which is what transformers and vLLM go by.

    A file that cannot be opened is an error only for the rank that needs it.
    """
    held: Homes = {}
    for path in sorted(set(listed.values())):
        with contextlib.suppress(ValueError, OSError):
            held |= {name: path for name in _contents(path) if name not in held or listed.get(name) == path}
    return listed | held
