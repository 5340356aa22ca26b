"""The model that `--model` names."""

import re
from pathlib import Path

from pypto_moe.interfaces.layer.checkpoint.config import moe_config, read_config
from pypto_moe.interfaces.model.config import MoEConfig
from pypto_moe.kernels.specs import Routing
from pypto_moe.tools.common.names import GROUPED_MATMUL, PRESET_CONFIGS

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


def find_model(name: str) -> MoEConfig:
    if name in PRESETS:
        return PRESETS[name]
    if (path := Path(name).expanduser()).exists():
        return read_config(path)
    if re.fullmatch(r"[^/]*=[^/]*", name):
        return _from_sizes(name)
    raise ValueError(
        f"--model must be one of {', '.join(PRESETS)}, sizes such as {GROUPED_MATMUL}, or an existing config.json, "
        f"got {name!r}"
    )
