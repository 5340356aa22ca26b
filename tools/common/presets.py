"""What `--model` and `--quant` name. Imports no torch."""

import re
from pathlib import Path
from typing import NamedTuple

from pypto_moe.interfaces.model_config import MoEConfig
from pypto_moe.kernels import specs

PRESETS = {
    "glm-4.5": MoEConfig(5120, 160, 8, 1536, factor=2.5),
    "glm-4.5-air": MoEConfig(4096, 128, 8, 1408),
    "deepseek-v3": MoEConfig(7168, 256, 8, 2048, groups=8, kept_groups=4, factor=2.5),
    "qwen3-30b-a3b": MoEConfig(2048, 128, 8, 768, shared_experts=0, scoring="softmax", has_bias=False),
    "glm-5": MoEConfig(6144, 256, 8, 2048, factor=2.5),
    "deepseek-v4-flash": MoEConfig(4096, 256, 6, 2048, scoring="sqrtsoftplus", factor=1.5, swiglu_limit=10.0),
    "qwen3.5-35b-a3b": MoEConfig(2048, 256, 8, 512, scoring="softmax", has_bias=False, gated_shared=True),
    "minimax-m2": MoEConfig(3072, 256, 8, 1536, shared_experts=0),
}
TP_SIZES = (1, 2, 4, 8, 16)
ROUTINGS = ("even", "random", "skewed")


class Scheme(NamedTuple):
    format: specs.Format
    smooth: bool = False


SCHEMES = {
    "w8a8": Scheme(specs.W8A8),
    "w8a8-smooth": Scheme(specs.W8A8, smooth=True),
    "w8a16": Scheme(specs.W8A16),
    "fp8": Scheme(specs.FP8),
    "fp8-smooth": Scheme(specs.FP8, smooth=True),
    "fp8-a16": Scheme(specs.FP8_A16),
    "none": Scheme(specs.UNQUANTIZED),
}

# The default for the grouped matmul. 72 tokens make m=576.
GROUPED_MATMUL = "k=2048,n=7168,e=8"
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
    return MoEConfig(sizes["n"], sizes["e"], min(sizes["e"], MOST_ROWS_PER_TOKEN), sizes["k"])


def find_model(name: str) -> MoEConfig:
    if name in PRESETS:
        return PRESETS[name]
    if (path := Path(name).expanduser()).exists():
        from pypto_moe.interfaces.layer.config import read_config

        return read_config(path)
    if re.fullmatch(r"[^/]*=[^/]*", name):
        return _from_sizes(name)
    raise ValueError(
        f"--model must be one of {', '.join(PRESETS)}, sizes such as {GROUPED_MATMUL}, or an existing config.json, "
        f"got {name!r}"
    )
