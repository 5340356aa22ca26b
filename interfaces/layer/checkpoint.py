"""One layer of a Hugging Face folder as a source of weights. Only safetensors files are opened."""

import re
from pathlib import Path, PurePosixPath
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from pypto_moe.interfaces import checks
from pypto_moe.interfaces.layer.config import family_of, read_config, read_json, text_fields
from pypto_moe.interfaces.layer.named_tensors import NamedTensors
from pypto_moe.interfaces.layer.quantization import require_supported

# Vision towers and draft models number their layers too.
IN_A_LAYER = r"(?P<prefix>(?:(?:model|language_model)\.)*layers\.(?P<layer>\d+)\.{block}\.)(?P<name>.+)"


def _open(path: Path) -> Any:
    if not path.is_file():
        raise FileNotFoundError(f"the shard {path} is missing")
    try:
        return safe_open(path, framework="pt")
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated or is no safetensors file: {error}") from None


def _visible(folder: Path, pattern: str) -> list[Path]:
    return sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))


def _from_index(index: Path) -> dict[str, Path]:
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
        raise ValueError(f"{index} must have a weight_map from tensor names to file names")
    paths = {shard: PurePosixPath(shard) for shard in set(shards.values())}
    if outside := [shard for shard, path in paths.items() if path.is_absolute() or ".." in path.parts]:
        raise ValueError(f"{index} must name files inside its folder, got {outside[0]}")
    files = {shard: index.parent / path for shard, path in paths.items()}
    return {name: files[shard] for name, shard in shards.items()}


def _locate_tensors(folder: Path) -> dict[str, Path]:
    indices = _visible(folder, "*.safetensors.index.json")
    if len(indices) > 1:
        raise ValueError(f"{folder} must have one index, got {' and '.join(index.name for index in indices)}")
    if indices:
        return _from_index(indices[0])
    if not (paths := _visible(folder, "*.safetensors")):
        raise FileNotFoundError(f"{folder} has no .safetensors file. Pickled weights (.bin, .pt) are never loaded.")
    homes: dict[str, Path] = {}
    for path in paths:
        for name in _open(path).keys():  # noqa: SIM118
            if homes.setdefault(name, path) != path:
                raise ValueError(f"{name} is in both {homes[name]} and {path.name}, and no index says which counts")
    return homes


class Checkpoint(NamedTensors):
    def __init__(self, folder: Path, layer: int) -> None:
        layer = checks.integer("layer", layer, 0, 1 << 16)
        if not folder.is_dir():
            raise FileNotFoundError(f"a checkpoint must be a local folder, and {folder} is none")
        config, homes = read_config(folder), _locate_tensors(folder)
        fields = text_fields(read_json(folder / "config.json"))
        naming = family_of(fields).names
        in_a_layer = re.compile(IN_A_LAYER.format(block=naming.block))
        matches = [match for match in map(in_a_layer.fullmatch, homes) if match]
        sparse = {int(match["layer"]) for match in matches if match["name"].startswith((naming.router, naming.experts))}
        own = [match for match in matches if int(match["layer"]) == layer]
        if layer not in sparse:
            others = f"its MoE layers run from {min(sparse)} to {max(sparse)}" if sparse else "it has no MoE layer"
            raise ValueError(f"layer {layer} {'is dense' if own else 'does not exist'} in {folder}; {others}")

        self.homes = {match["name"]: (homes[match[0]], match[0]) for match in own}
        self.files: dict[Path, Any] = {}
        super().__init__(config, naming, self.homes, f"layer {layer} in {folder}")
        modules = [own[0]["prefix"] + module for module in self.modules]
        require_supported(folder, fields, modules)
        self.check_names()

    def _slice(self, name: str) -> Any:
        path, full_name = self.homes[name]
        if path not in self.files:
            self.files[path] = _open(path)
        try:
            return self.files[path].get_slice(full_name)
        except SafetensorError:
            raise ValueError(f"{path} lacks {full_name}, which the index places there") from None

    def shape(self, name: str) -> list[int]:
        return self._slice(name).get_shape()

    def read(self, name: str, index: tuple[slice, ...]) -> Tensor:
        return self._slice(name)[index if self.shape(name) else ...]
