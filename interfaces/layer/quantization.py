"""Whether a checkpoint's own quantisation is the one that our kernels compute."""

import re
from pathlib import Path
from typing import Any

from pypto_moe.interfaces.layer.config import read_json
from pypto_moe.interfaces.layer.families import Fields

SUPPORTED = "pypto-moe reads 16-bit weights, ModelSlim W8A8_DYNAMIC, and compressed-tensors W8A8 with dynamic tokens"
# field: (allowed values, its value if left out)
INT8 = {"num_bits": ((8,), 8), "type": (("int",), "int"), "symmetric": ((True,), True)}
SCHEME: dict[str, dict[str, tuple[tuple[Any, ...], Any]]] = {
    "weights": {**INT8, "strategy": (("channel", "tensor"), "tensor")},
    "input_activations": {**INT8, "strategy": (("token",), "token"), "dynamic": ((True,), False)},
}


def _refuse(path: Path, what: str) -> ValueError:
    return ValueError(f"{path}: unsupported quantisation: {what}. {SUPPORTED}.")


def _check_modelslim(path: Path, description: Fields, modules: list[str]) -> None:
    for module in modules:
        if (kind := description.get(f"{module}.weight")) not in ("W8A8_DYNAMIC", "FLOAT"):
            raise _refuse(path, f"{module}.weight is {kind or 'not described'}")


def _names(targets: list[str], module: str) -> bool:
    return any(
        re.match(target[3:], module) if target.startswith("re:") else target in (module, "Linear") for target in targets
    )


def _check_compressed_tensors(path: Path, config: Fields, modules: list[str]) -> None:
    if config.get("transform_config"):
        raise _refuse(path, "it has a transform_config")
    if (sparsity := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise _refuse(path, f"its sparsity_config has the format {sparsity}")
    quantized = [module for module in modules if not _names(config.get("ignore") or [], module)]
    for name, group in (config.get("config_groups") or {}).items():
        if not any(_names(group["targets"], module) for module in quantized):
            continue
        for part, rules in SCHEME.items():
            if not group.get(part):
                raise _refuse(path, f"{name} has no {part}")
            for field, (allowed, if_absent) in rules.items():
                if (value := group[part].get(field, if_absent)) not in allowed:
                    raise _refuse(path, f"{name} has {part}.{field} = {value}")
        if group.get("output_activations"):
            raise _refuse(path, f"{name} has output_activations")


def require_supported(folder: Path, fields: Fields, modules: list[str]) -> None:
    """`fields` are those of `config.json`, and `modules` the full names of the layer's projections."""
    if descriptions := sorted(folder.glob("quant_model_description*.json")):
        for path in descriptions:
            _check_modelslim(path, read_json(path), modules)
        return
    path, config = folder / "config.json", fields.get("quantization_config") or fields.get("compression_config")
    if str(fields.get("quantize") or "w8a8_dynamic").lower() != "w8a8_dynamic":
        raise _refuse(path, f"quantize is {fields['quantize']}, and quant_model_description.json is missing")
    if not config:
        return
    try:
        if config.get("quant_method") == "compressed-tensors":
            _check_compressed_tensors(path, config, modules)
        elif "model_quant_type" in config:  # older ModelSlim releases put the description here
            _check_modelslim(path, config, modules)
        else:
            raise _refuse(path, f"quant_method is {config.get('quant_method')}")
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise ValueError(f"{path}: quantization_config is malformed ({error!r})") from None
