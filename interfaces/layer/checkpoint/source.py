"""One layer of a Hugging Face folder as a source of weights."""

import functools
import os

import torch

from pypto_moe.interfaces.layer.checkpoint.config import family_of, read_config, read_json, text_fields
from pypto_moe.interfaces.layer.checkpoint.families import BIAS
from pypto_moe.interfaces.layer.checkpoint.hub import Repository
from pypto_moe.interfaces.layer.checkpoint.named_tensors import NamedTensors
from pypto_moe.interfaces.layer.checkpoint.quantization import Module, Quantization, Scheme
from pypto_moe.interfaces.layer.checkpoint.stored_matrix import COMPANIONS, StoredMatrix, scale_of
from pypto_moe.interfaces.layer.messages import KEEPING_16_BITS, some
from pypto_moe.interfaces.layer.source import ALL, PROJECTIONS, Gates, Projection, Source
from pypto_moe.interfaces.ops import checks
from pypto_moe.interfaces.runtime.log import warn_once

SHARED_GATE = "shared_expert_gate.weight"
STACKS = ("experts.gate_up_proj", "experts.down_proj")


class Checkpoint(Source):
    """Reads parts of tensors, and refuses any tensor that would go unused."""

    def __init__(self, path: str | os.PathLike[str], layer: int) -> None:
        layer = checks.integer("layer", layer, 0, 1 << 16)
        repository = Repository(path)
        folder = repository.folder
        self.name, self.config = repository.name, read_config(folder, layer)
        document = read_json(folder / "config.json")
        fields, chosen_file = text_fields(document), document.get("transformers_weights")
        names, depth = family_of(document).names, fields.get("num_hidden_layers")
        self.tensors = NamedTensors(repository, layer, names, chosen_file, depth)
        self.where, self.quantization = self.tensors.where, Quantization(folder, fields)

        experts = [*range(self.config.experts), *([None] if self.config.shared_experts else [])]
        owners = {self._weight_name(expert, name): expert for expert in experts for name in PROJECTIONS}
        self.matrices = {name: self._matrix(name, expert) for name, expert in owners.items()}
        self._check_names()

    def _stored(self, weight: str) -> str | None:
        return next((name for name in (weight, f"{weight}_packed") if name in self.tensors), None)

    def _weight_name(self, expert: int | None, projection: str) -> str:
        """Routed experts may be stacked, and the gate and up projections may be one matrix."""
        if expert is not None and self._stored(STACKS[0]):
            return STACKS[projection == "down_proj"]
        owner = "shared_experts" if expert is None else f"experts.{expert}"
        if projection != "down_proj" and self._stored(fused := f"{owner}.gate_up_proj.weight"):
            return fused
        return f"{owner}.{projection}.weight"

    def _scheme(self, name: str) -> Scheme:
        if (stored := self._stored(name)) is None:
            return Scheme()
        module = Module(
            stored=self.tensors.stored_name(stored).removesuffix("_packed").removesuffix(".weight"),
            in_memory=f"{self.tensors.block}.{name.removesuffix('.weight')}",
            has_scale=scale_of(self.tensors, name) is not None,
            is_shared=name.startswith("shared"),
            has_integer_bytes=functools.partial(self.tensors.has_integer_bytes, stored),
        )
        return self.quantization.scheme(module)

    def _matrix(self, name: str, expert: int | None) -> StoredMatrix:
        experts, hidden, width = self.config.experts, self.config.hidden, self.width(expert)
        shape = (hidden, width) if "down_proj" in name else ((2 if "gate_up_proj" in name else 1) * width, hidden)
        if name not in STACKS:
            return StoredMatrix(self.tensors, name, self._scheme(name), shape)
        stacks = [self.tensors.shape(stack) for stack in STACKS if stack in self.tensors]
        transposed = stacks == [[experts, hidden, 2 * width], [experts, width, hidden]]  # as in Qwen3-VL
        return StoredMatrix(self.tensors, name, self._scheme(name), shape, experts, transposed)

    def _check_names(self) -> None:
        config = self.config
        gates = {"gate.weight": True, BIAS: config.has_bias, "gate.tid2eid": config.hash_vocabulary}
        needed = [name for name, is_used in (gates | {SHARED_GATE: config.gated_shared}).items() if is_used]
        known = {*needed, *self.matrices}
        if config.hash_vocabulary:  # the table chooses the experts, so a bias has nothing to shift
            known.add(BIAS)
        for name in (name for name, matrix in self.matrices.items() if matrix.scale_name):
            known |= {name + suffix for suffix in COMPANIONS}
            known.add(name.removesuffix("weight") + "scale_bias")  # sums of the weights, for CANN's int4 matmul
        known |= {name + suffix for name in self.matrices for suffix in ("_packed", "_offset", "_zero_point")}
        if unused := sorted(self.tensors.homes.keys() - known):
            raise ValueError(f"{self.where} has {some(unused)}, which pypto-moe does not compute for this config")
        if missing := [name for name in (*needed, *self.matrices) if not self._stored(name)]:
            raise ValueError(f"{self.where} lacks {some(missing)}")

    def gates(self) -> Gates:
        config, read = self.config, self.tensors.read
        table = [config.hash_vocabulary, config.top_k]
        return Gates(
            read("gate.weight", [config.experts, config.hidden], checks.FLOAT),
            read(BIAS, [config.experts], checks.FLOAT) if config.has_bias else None,
            read("gate.tid2eid", table, (torch.int32, torch.int64)) if config.hash_vocabulary else None,
            read(SHARED_GATE, [1, config.hidden], checks.FLOAT) if config.gated_shared else None,
        )

    def projection(self, expert: int | None, name: str, part: slice = ALL) -> Projection:
        matrix, width = self.matrices[self._weight_name(expert, name)], self.width(expert)
        first, last, _ = part.indices(width)
        offset = width if name == "up_proj" and "gate_up_proj" in matrix.name else 0
        own = slice(offset + first, offset + last)
        return matrix.read(expert or 0, *((ALL, own) if name == "down_proj" else (own, ALL)))

    def _part(self, shared: bool) -> list[StoredMatrix]:
        return [matrix for name, matrix in self.matrices.items() if name.startswith("shared") == shared]

    def keeps_16_bits(self, shared: bool) -> bool:
        is_quantized = self.quantization.is_declared or any(matrix.scale_name for matrix in self.matrices.values())
        return is_quantized and not all(matrix.scale_name for matrix in self._part(shared))

    def log_conversions(self, quant: str | None) -> None:
        """Says where the weights differ from what is stored or from `quant`, once for all the folder's layers."""
        changes, advice = [], ""
        for shared, part in ((False, "routed experts"), (True, "shared expert")):
            forms = {matrix.form for matrix in self._part(shared)}
            result = "int8" if quant and not self.keeps_16_bits(shared) else "16 bits"
            if converted := sorted(forms - {result}):
                advice = f" {KEEPING_16_BITS}" if "16 bits" in converted else advice
                changes.append(f"{part} converted from {' and '.join(converted)} to {result}")
            elif quant and self.keeps_16_bits(shared):
                changes.append(f"{part} kept in 16 bits, as stored")
        if changes:
            warn_once(f"{self.name}: {'; '.join(changes)}.{advice}")
