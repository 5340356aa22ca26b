"""The `vllm.general_plugins` entry point. vLLM calls it in every process, so it imports as little as it can."""

import functools
import os
from importlib import metadata
from typing import Any

from packaging.version import Version

from pypto_moe.interfaces.vllm_plugin import switches
from pypto_moe.interfaces.vllm_plugin.log import logger

# Later releases move the scaling factor out of the routing, where a mismatch would go unnoticed.
SUPPORTED_VERSION = "0.23.0"


def _is_build_of(found: Version, release: Version) -> bool:
    """Post-releases and local builds, such as `+empty`, keep their release's code."""
    return (found.release, found.pre, found.dev) == (release.release, release.pre, release.dev)


def _unknown_version() -> str | None:
    for package in ("vllm-ascend", "vllm"):
        try:
            version = metadata.version(package)
        except metadata.PackageNotFoundError:
            return f"{package} is not installed"
        if not _is_build_of(Version(version), Version(SUPPORTED_VERSION)):
            return f"it supports {package} {SUPPORTED_VERSION}, not {version}"
    return None


def register() -> None:
    """Have each worker of this process hand its MoE layers over once it has loaded them."""
    ops = switches.parse(os.environ.get(switches.VARIABLE, ""))
    if not ops:
        return
    if reason := _unknown_version():
        logger.warning("pypto-moe replaces no MoE layer: %s.", reason)
        return

    # Ascend's own worker class cannot be imported this early, nor in a process without an NPU.
    from vllm.v1.worker.worker_base import WorkerBase

    stock_init = getattr(WorkerBase.__init__, "before_pypto_moe", WorkerBase.__init__)

    @functools.wraps(stock_init)
    def init(worker: Any, *args: Any, **kwargs: Any) -> None:
        from pypto_moe.interfaces.vllm_plugin.worker import attach

        stock_init(worker, *args, **kwargs)
        attach(worker, ops)

    vars(init)["before_pypto_moe"] = stock_init
    WorkerBase.__init__ = init
