"""Runs the official vllm and vllm-ascend on the CPU. Importing this package sets the process up for that."""

import importlib
import os
import tempfile
from importlib import metadata

scratch = tempfile.TemporaryDirectory(prefix="pypto-moe-vllm-", dir=os.environ.get("HARNESS_SCRATCH"))

os.environ.update(
    GLOO_SOCKET_IFNAME="lo",
    HARNESS_SCRATCH=scratch.name,  # the ranks keep theirs inside
    HF_HUB_OFFLINE="1",
    HCCL_OP_EXPANSION_MODE="AIV",
    PYPTO_MOE_TABLE=f"{scratch.name}/tilings.json",
    TORCH_DEVICE_BACKEND_AUTOLOAD="0",
    VLLM_CACHE_ROOT=scratch.name,
    VLLM_CONFIG_ROOT=scratch.name,
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
    VLLM_PLUGINS="pypto_moe",  # and so not the Ascend platform, which `host` adapts
)

from harness import npu  # noqa: E402

npu.install()

from harness import host  # noqa: E402, F401

RELEASE = metadata.version("vllm-ascend")
release = importlib.import_module(f"harness.v0_{RELEASE.split('.')[1]}")
