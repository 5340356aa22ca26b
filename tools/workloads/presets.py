"""The models that `--model` names."""

from pathlib import Path

from pypto_moe.interfaces.layer.config import read_config
from pypto_moe.interfaces.model_config import MoEConfig

PRESETS = {
    "glm-4.5": MoEConfig(5120, 160, 8, 1536, factor=2.5),
    "glm-4.5-air": MoEConfig(4096, 128, 8, 1408),
    "deepseek-v3": MoEConfig(7168, 256, 8, 2048, groups=8, kept_groups=4, factor=2.5),
    "qwen3-30b-a3b": MoEConfig(2048, 128, 8, 768, shared_experts=0, scoring="softmax", has_bias=False),
}
TP_SIZES = (1, 2, 4, 8, 16)

# The default for the grouped matmul. 72 tokens make m=576.
GROUPED_MATMUL = "k=2048,n=7168,e=8"


def find_model(name: str) -> MoEConfig:
    if name == GROUPED_MATMUL:
        return MoEConfig(7168, 8, 8, 2048)
    if name in PRESETS:
        return PRESETS[name]
    if not (path := Path(name).expanduser()).exists():
        raise ValueError(f"--model must be one of {', '.join(PRESETS)} or an existing config.json, got {name!r}")
    return read_config(path)
