"""The model that `--model` names."""

import json
import re
from pathlib import Path

from pypto_moe.interfaces.layer.checkpoint.config import has_family, moe_config, read_json, text_fields
from pypto_moe.interfaces.layer.checkpoint.hub import download, is_hub_id
from pypto_moe.interfaces.layer.checkpoint.quantization import declared_method
from pypto_moe.interfaces.layer.transformers.from_config import block_config
from pypto_moe.interfaces.model.config import MoEConfig
from pypto_moe.interfaces.runtime.log import warn_once
from pypto_moe.kernels.specs import Routing
from pypto_moe.tools.common.names import FP32_GATES, GROUPED_MATMUL, PRESET_CONFIGS

PRESETS = {name: moe_config(config) for name, config in PRESET_CONFIGS.items()}
MOST_ROWS_PER_TOKEN = 8


def _from_sizes(text: str) -> MoEConfig:
    """The model whose down projection is e experts of [k, n]."""
    usage = f"--model takes k, n and e once each, as in {GROUPED_MATMUL}"
    sizes: dict[str, int] = {}
    for part in text.split(","):
        name, _, value = (word.strip() for word in part.partition("="))
        if name not in ("k", "n", "e") or name in sizes:
            raise ValueError(f"{usage}, and {name!r} is {'repeated' if name in sizes else 'unknown'} in {text!r}")
        if not value.isdecimal() or int(value) < 1:
            raise ValueError(f"{name} in --model must be a positive integer, got {value!r}")
        sizes[name] = int(value)
    if missing := [name for name in "kne" if name not in sizes]:
        raise ValueError(f"{usage}, and {text!r} lacks {' and '.join(missing)}")
    routing = Routing(top_k=min(sizes["e"], MOST_ROWS_PER_TOKEN))
    return MoEConfig(hidden=sizes["n"], experts=sizes["e"], intermediate=sizes["k"], routing=routing)


def _from_file(file: Path) -> MoEConfig:
    document = read_json(file)
    try:
        config = moe_config(document) if has_family(document) else block_config(json.dumps(document))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{file}: {error}") from None
    if method := declared_method(file.parent, text_fields(document)):
        warn_once(
            f"{file}: this model is quantised with {method}, but --model takes only its sizes and routing. "
            "The weights have the format that --quant names, which is w8a8 by default."
        )
    return config


def _config_file(name: str) -> Path | None:
    if (path := Path(name).expanduser()).exists():
        return path / "config.json" if path.is_dir() else path
    return download(name) / "config.json" if is_hub_id(name) else None


def gate_dtype(name: str) -> str:
    """The type in which vLLM-Ascend holds this model's gate."""
    if name in PRESET_CONFIGS:
        document = PRESET_CONFIGS[name]
    else:
        document = read_json(file) if (file := _config_file(name)) else {}
    families = (str(part.get("model_type")).removesuffix("_text") for part in (document, text_fields(document)))
    return "fp32" if any(family in FP32_GATES for family in families) else "bf16"


def find_model(name: str) -> MoEConfig:
    if name in PRESETS:
        return PRESETS[name]
    if file := _config_file(name):
        return _from_file(file)
    if re.fullmatch(r"[^/]*=[^/]*", name):
        return _from_sizes(name)
    raise ValueError(
        f"--model must be one of {', '.join(PRESETS)}, sizes such as {GROUPED_MATMUL}, an existing config.json, "
        f"or a hub id such as org/name, got {name!r}"
    )
