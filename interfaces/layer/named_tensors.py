"""The tensors of one MoE block in a checkpoint, under the names that GLM-4.5 gives them."""

import functools
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from pypto_moe.interfaces.layer.tensor_files import as_held, locate_tensors, open_file

# Vision towers and draft models number their layers too, under other prefixes.
IN_A_BLOCK = re.compile(
    r"(?P<root>(?:(?:model|language_model)\.)*)(?:layers|blocks)\.(?P<layer>\d+)"
    r"\.(?:mlp|block_sparse_moe|ffn)\.(?P<name>.+)"
)


def _renamed(name: str, names: dict[str, str]) -> str:
    """Replaces whole parts of a dotted name. A weight's companions, such as `weight_scale`, follow it."""
    table = {ours: ours for ours in names.values()} | names
    parts = "|".join(map(re.escape, sorted(table, key=len, reverse=True)))
    whole = rf"(?<![^.])({parts})(?=\.|$|_scale|_packed|_shape|_zero_point)"
    return re.sub(whole, lambda part: table[part[0]], name) if names else name


class NamedTensors:
    def __init__(self, folder: Path, layer: int, names: dict[str, str], chosen_file: object) -> None:
        self.where, self._open = f"layer {layer} in {folder}", functools.cache(open_file)
        homes = locate_tensors(folder, chosen_file)
        matches = [match for match in map(IN_A_BLOCK.fullmatch, homes) if match]
        own = [match for match in matches if int(match["layer"]) == layer]
        distinct = {match["name"] for match in matches}
        of_moe = {name for name in distinct if _renamed(name, names).startswith(("gate.", "experts."))}
        if layer not in (sparse := {int(match["layer"]) for match in matches if match["name"] in of_moe}):
            others = f"its MoE layers run from {min(sparse)} to {max(sparse)}" if sparse else "it has no MoE layer"
            raise ValueError(f"layer {layer} {'is dense' if own else 'does not exist'} in {folder}; {others}")

        found = as_held({match[0]: homes[match[0]] for match in own})
        self.homes: dict[str, tuple[Path, str]] = {}
        for match in map(IN_A_BLOCK.fullmatch, found):
            if match and int(match["layer"]) == layer:
                name = _renamed(match["name"], names)
                if self.homes.setdefault(name, (found[match[0]], match[0]))[1] != match[0]:
                    raise ValueError(f"{folder} has both {self.stored_name(name)} and {match[0]}, which mean the same")
        # Whatever the checkpoint calls it, this is the block's name in a transformers model.
        root = "model.language_model." if "language_model" in own[0]["root"] else "model."
        self.block = f"{root}layers.{layer}.mlp"

    def __contains__(self, name: str) -> bool:
        return name in self.homes

    def stored_name(self, name: str) -> str:
        return self.homes[name][1]

    def error(self, name: str, complaint: str) -> ValueError:
        return ValueError(f"{self.stored_name(name)} of {self.where} {complaint}")

    def _slice(self, name: str) -> Any:
        path, stored_name = self.homes[name]
        try:
            return self._open(path).get_slice(stored_name)
        except SafetensorError:
            raise ValueError(f"{path} lacks {stored_name}, which the index places there") from None

    def shape(self, name: str) -> list[int]:
        return self._slice(name).get_shape()

    def has_8_bits(self, name: str) -> bool:
        return self._slice(name).get_dtype().startswith(("I8", "U8", "F8"))

    def read(
        self, name: str, shape: list[int], dtypes: tuple[torch.dtype, ...], index: tuple[slice, ...] = ()
    ) -> Tensor:
        """Part of a tensor, which must have that shape and one of those types, and be finite."""
        if self.shape(name) != shape:
            raise self.error(name, f"must have shape {shape} by its config, got {self.shape(name)}")
        tensor = self._slice(name)[index or ...]
        if tensor.dtype not in dtypes:
            raise self.error(name, f"must have dtype {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
        if tensor.is_floating_point() and tensor.element_size() == 1:  # torch computes little in 8-bit floats
            tensor = tensor.float()
        if tensor.is_floating_point() and not tensor.isfinite().all():
            raise self.error(name, "must be finite, got NaN or Inf")
        return tensor
