"""What a checkpoint declares about the quantisation of each module, and whether we can read that."""

import contextlib
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pypto_moe.interfaces.layer.checkpoint.config import read_json
from pypto_moe.interfaces.layer.checkpoint.families import Fields

SUPPORTED = "pypto-moe reads 16-bit, fp8, int8 and int4 weights, with no static scales for the activations"


class Scheme(NamedTuple):
    """How to read a quantised matrix [out, in]."""

    number: Literal["int8", "int4", "fp8", "fp4"] = "int8"
    block: tuple[int, int] | None = None  # what shares a scale, unless that is an output channel or the whole matrix
    symmetric: bool = True

    def __str__(self) -> str:
        if self.block is None:
            return self.number
        rows, columns = self.block
        return f"{self.number} in " + (f"groups of {columns}" if rows == 1 else f"{rows} x {columns} blocks")


class Module(NamedTuple):
    stored: str  # its full name in the checkpoint
    in_memory: str  # and in transformers, which is what llmcompressor writes in its targets
    has_scale: bool
    is_shared: bool
    has_integer_bytes: Callable[[], bool]  # this opens its file


class Unsupported(Exception):
    pass


MODELSLIM = {
    "FLOAT": Scheme(),
    "W8A8_DYNAMIC": Scheme("int8"),
    "W4A8_DYNAMIC": Scheme("int4"),
    "WFP8AFP8_DYNAMIC": Scheme("fp8"),
}
# Where a transform is already part of the weights, or belongs to the attention.
NEED_NO_WORK = {"weight_input", "weight_output", "q_attn", "k_cache"}
COMPRESSED_NUMBERS: dict[tuple[str, int], Any] = {("int", 8): "int8", ("int", 4): "int4", ("float", 8): "fp8"}


def _block(sizes: Any) -> tuple[int, int]:
    rows, columns = map(int, sizes.split("x") if isinstance(sizes, str) else sizes)
    if min(rows, columns) < 1:
        raise ValueError(f"a block or group of {sizes}")
    return rows, columns


def _modelslim(description: Fields, module: Module) -> Scheme:
    kind = description.get(f"{module.stored}.weight") or description.get(module.stored)
    if kind not in MODELSLIM:
        raise Unsupported(f"{module.stored}.weight is {kind or 'not described'}")
    return MODELSLIM[kind]


def _fp8(config: Fields, module: Module) -> Scheme:
    if module.has_scale and config.get("activation_scheme") == "static":
        raise Unsupported("activation_scheme is static")
    stated = config["expert_dtype"]
    if not module.is_shared and (stated == "fp4" or (config["may_be_fp4"] and module.has_integer_bytes())):
        if stated not in (None, "fp4"):
            raise Unsupported(f"expert_dtype is {stated}, but {module.stored} is stored as fp4 is, in integer bytes")
        return Scheme("fp4", (1, 32))
    return Scheme("fp8", _block(sizes) if (sizes := config.get("weight_block_size")) else None)


def group_of(groups: Fields, *names: str) -> str | None:
    """The compressed-tensors group of a Linear with these names. A name beats a regex, and a regex beats a class."""
    owners = {target: name for name, group in groups.items() for target in group["targets"]}
    patterns = sorted(target for target in owners if target.startswith("re:"))
    matching = [pattern for name in names for pattern in patterns if re.match(pattern[3:], name)]
    return next((owners[target] for target in (*names, *matching, "Linear") if target in owners), None)


def _compressed_tensors(config: Fields, module: Module) -> Scheme:
    for name, transform in ((config.get("transform_config") or {}).get("config_groups") or {}).items():
        if online := {step["location"] for step in transform["apply"]} - NEED_NO_WORK:
            raise Unsupported(f"{name} of its transform_config transforms the {min(online)} of a layer at every call")
    if (sparsity := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise Unsupported(f"its sparsity_config has the format {sparsity}")
    groups = config.get("config_groups") or {}
    if not module.has_scale or (name := group_of(groups, module.stored, module.in_memory)) is None:
        return Scheme()
    weights, inputs = groups[name].get("weights"), groups[name].get("input_activations")
    if not weights:
        raise Unsupported(f"{name} has no weights")
    if inputs and inputs.get("dynamic") is not True:
        raise Unsupported(f"{name} has input_activations.dynamic = {inputs.get('dynamic', False)}")
    if groups[name].get("output_activations"):
        raise Unsupported(f"{name} has output_activations")
    if (number := (weights.get("type", "int"), weights.get("num_bits", 8))) not in COMPRESSED_NUMBERS:
        raise Unsupported(f"{name} has weights.type = {number[0]} and weights.num_bits = {number[1]}")
    group_size = weights.get("group_size") or -1
    strategy = weights.get("strategy") or ("group" if group_size > 0 else "channel")
    blocks = {"tensor": None, "channel": None, "group": (1, group_size), "block": weights.get("block_structure", ())}
    if strategy not in blocks:
        raise Unsupported(f"{name} has weights.strategy = {strategy}")
    block = None if strategy in ("tensor", "channel") else _block(blocks[strategy])
    return Scheme(COMPRESSED_NUMBERS[number], block, weights.get("symmetric", True))


def _reader(fields: Fields, config: Any) -> Callable[[Module], Scheme]:
    if str(fields.get("quantize") or "w8a8_dynamic").lower() != "w8a8_dynamic":
        raise Unsupported(f"quantize is {fields['quantize']}, and quant_model_description.json is missing")
    if not config:
        return lambda module: Scheme()
    if (method := config.get("quant_method")) == "compressed-tensors":
        return partial(_compressed_tensors, config)
    if method in ("fp8", "mxfp8"):
        experts = {"expert_dtype": fields.get("expert_dtype"), "may_be_fp4": fields.get("model_type") == "deepseek_v4"}
        return partial(_fp8, experts | config)
    if "model_quant_type" in config:  # older ModelSlim releases put the description here
        return partial(_modelslim, config)
    raise Unsupported(f"quant_method is {method}")


def _descriptions(folder: Path) -> list[Path]:
    return sorted(folder.glob("quant_model_description*.json"), key=lambda path: (len(path.name), path))


def _config(fields: Fields) -> Any:
    return fields.get("quantization_config") or fields.get("compression_config")


def declared_method(folder: Path, fields: Fields) -> str | None:
    """The name of the quantisation that a folder declares, whether we can read it or not."""
    if _descriptions(folder):
        return "ModelSlim"
    if config := _config(fields):
        stated = config if isinstance(config, dict) else {}
        return str(stated.get("quant_method") or stated.get("model_quant_type") or "an unnamed method")
    return fields.get("quantize") or None


class Quantization:
    """That of a folder. `fields` are those of its `config.json`."""

    def __init__(self, folder: Path, fields: Fields) -> None:
        descriptions, config = _descriptions(folder), _config(fields)
        self.path = descriptions[0] if descriptions else folder / "config.json"
        self.is_declared = declared_method(folder, fields) is not None
        description = read_json(self.path) if descriptions else None
        with self._naming_the_file():
            self._read = _reader(fields, config) if description is None else partial(_modelslim, description)

    @contextlib.contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except Unsupported as what:
            raise ValueError(f"{self.path}: unsupported quantisation: {what}. {SUPPORTED}.") from None
        except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
            raise ValueError(f"{self.path}: the quantisation's description is malformed ({error!r})") from None

    def scheme(self, module: Module) -> Scheme:
        with self._naming_the_file():
            return self._read(module)
