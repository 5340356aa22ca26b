"""The tensors of one MoE block in a checkpoint, under the names that GLM-4.5 gives them."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from pypto_moe.interfaces.layer.checkpoint.hub import Repository
from pypto_moe.interfaces.layer.checkpoint.tensor_files import Homes, as_held, left_over, locate_tensors, open_file
from pypto_moe.interfaces.layer.messages import some

BLOCK = r"\.(?:mlp|block_sparse_moe|ffn)\."
# Vision towers number their layers too, under other prefixes.
IN_A_BLOCK = re.compile(
    r"(?P<root>(?:(?:model|language_model)\.)*)(?:layers|blocks|(?P<draft>mtp(?:\.layers)?))\.(?P<number>\d+)"
    rf"{BLOCK}(?P<name>.+)"
)
ANY_EXPERTS = re.compile(r"(.+?)\.experts\.")


def _renamed(name: str, names: dict[str, str]) -> str:
    """Replaces whole parts of a dotted name. A weight's companions, such as `weight_scale`, follow it."""
    table = {ours: ours for ours in names.values()} | names
    parts = "|".join(map(re.escape, sorted(table, key=len, reverse=True)))
    whole = rf"(?<![^.])({parts})(?=\.|$|_scale|_packed|_shape|_zero_point)"
    return re.sub(whole, lambda part: table[part[0]], name) if names else name


def _require_no_adapter(folder: Path, layer: int, everything: Homes) -> None:
    """transformers applies an adapter that lies beside the weights. One that leaves this block alone does no harm."""
    in_block = re.compile(rf"base_model\..*\.{layer}{BLOCK}|.*\.{layer}{BLOCK}.*lora_")
    culprits = [f"{path.name} holds {name}" for name, path in everything.items() if in_block.match(name)]
    culprits += [f"{path.name} may change it" for path in folder.glob("adapter_model.bin")]  # never unpickled
    if culprits:
        raise ValueError(
            f"layer {layer} in {folder} has a LoRA adapter, which pypto-moe does not apply: {culprits[0]}. Merge the "
            "adapter into the weights, or move it out of the folder to load the base model."
        )


class NamedTensors:
    def __init__(
        self, repository: Repository, layer: int, names: dict[str, str], chosen_file: object, depth: object
    ) -> None:
        """`depth` is the model's number of layers. Its draft layers are counted on from there, as in vLLM."""
        folder = repository.folder
        self.where, self._open = f"layer {layer} in {folder}", functools.cache(open_file)
        self._names, self._depth = names, depth
        homes = locate_tensors(folder, repository.fetch_listing(chosen_file))
        leftovers = left_over(folder, homes)
        _require_no_adapter(folder, layer, homes | leftovers)
        if layer not in self._sparse_layers(homes):
            raise self._absence(folder, layer, homes, leftovers)

        listed = {match[0]: homes[match[0]] for match in self._in_layer(layer, homes)}
        repository.fetch(listed.values())
        found = as_held(listed)
        own = self._in_layer(layer, found)
        self.homes: dict[str, tuple[Path, str]] = {}
        for match in own:
            name = _renamed(match["name"], names)
            if self.homes.setdefault(name, (found[match[0]], match[0]))[1] != match[0]:
                raise ValueError(f"{folder} has both {self.stored_name(name)} and {match[0]}, which mean the same")
        # Whatever the checkpoint calls it, this is the block's name in a transformers model.
        root = "model.language_model." if "language_model" in own[0]["root"] else "model."
        self.block = f"{root}layers.{layer}.mlp"

    def _numbered(self, homes: Homes) -> Iterator[tuple[int, re.Match[str]]]:
        """Each tensor of a block, and its layer."""
        for match in filter(None, map(IN_A_BLOCK.fullmatch, homes)):
            if isinstance(first := self._depth if match["draft"] else 0, int):
                yield first + int(match["number"]), match

    def _in_layer(self, layer: int, homes: Homes) -> list[re.Match[str]]:
        return [match for number, match in self._numbered(homes) if number == layer]

    def _sparse_layers(self, homes: Homes) -> set[int]:
        is_of_moe = functools.cache(lambda name: _renamed(name, self._names).startswith(("gate.", "experts.")))
        return {number for number, match in self._numbered(homes) if is_of_moe(match["name"])}

    def _absence(self, folder: Path, layer: int, homes: Homes, leftovers: Homes) -> ValueError:
        if strays := self._in_layer(layer, leftovers):
            file = leftovers[strays[0][0]].name
            return ValueError(f"layer {layer} in {folder} lies in {file}, which its index does not list. Add it there.")
        sparse, numbered = self._sparse_layers(homes), {match[0] for _, match in self._numbered(homes)}
        state = "is dense" if self._in_layer(layer, homes) else "does not exist"
        others = f"its MoE layers run from {min(sparse)} to {max(sparse)}" if sparse else "it has no MoE layer"
        unread = ((ANY_EXPERTS.match(name), path) for name, path in (leftovers | homes).items() if name not in numbered)
        if places := {match[1]: f"{match[1]} in {path.name}" for match, path in unread if match}:
            others += f". It also holds MoE blocks that cannot be loaded: {some(list(places.values()))}"
        return ValueError(f"layer {layer} {state} in {folder}; {others}")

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

    def has_integer_bytes(self, name: str) -> bool:
        return self._slice(name).get_dtype() in ("I8", "U8")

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
