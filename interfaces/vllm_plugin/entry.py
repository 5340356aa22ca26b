"""The `vllm.general_plugins` entry point. vLLM calls it in every process, so it imports as little as it can."""

import functools
import importlib
import logging
import os
from importlib import metadata
from typing import Any

from packaging.version import Version

from pypto_moe.interfaces.runtime.log import logger
from pypto_moe.interfaces.vllm_plugin import switches

# Each release of vllm-ascend, with its vllm and its module in `releases`. Private names change with each.
RELEASES = {"0.23.0": ("0.23.0", "v0_23"), "0.35.0rc1": ("0.35.0", "v0_35")}


def _release_of(package: str) -> str:
    """Post-releases and local builds, such as `+empty`, keep their release's code."""
    try:
        version = Version(metadata.version(package))
    except metadata.PackageNotFoundError:
        raise LookupError(f"{package} is not installed") from None
    return version.public.replace(f".post{version.post}", "")


def _installed_release() -> str:
    ascend = _release_of("vllm-ascend")
    if ascend not in RELEASES:
        raise LookupError(f"it supports vllm-ascend {' and '.join(RELEASES)}, not {ascend}")
    wanted, module = RELEASES[ascend]
    if (found := _release_of("vllm")) != wanted:
        raise LookupError(f"it supports vllm-ascend {ascend} with vllm {wanted}, not {found}")
    return f"{__package__}.releases.{module}"


def _log_through_vllm() -> None:
    theirs = logging.getLogger("vllm.pypto_moe")  # under "vllm", it gets vLLM's handler and level
    forward = logging.Handler()
    vars(forward)["emit"] = theirs.handle
    logger.handlers, logger.propagate = [forward], False
    logger.setLevel(theirs.getEffectiveLevel())


def register() -> None:
    """Have each worker of this process hand its MoE layers over once it has loaded them."""
    _log_through_vllm()  # also for model code that calls our ops itself
    value = os.environ.get(switches.VARIABLE, "")
    ops = switches.parse(value)
    if not ops:
        return
    try:
        release = _installed_release()
    except LookupError as reason:
        logger.warning("pypto-moe replaces no MoE layer: %s.", reason)
        return

    # Ascend's own worker class cannot be imported this early, nor in a process without an NPU.
    from vllm.v1.worker.worker_base import WorkerBase

    stock_init = getattr(WorkerBase.__init__, "before_pypto_moe", WorkerBase.__init__)

    @functools.wraps(stock_init)
    def init(worker: Any, *args: Any, **kwargs: Any) -> None:
        from pypto_moe.interfaces.vllm_plugin.worker import attach

        stock_init(worker, *args, **kwargs)
        attach(worker, importlib.import_module(release), ops, switches.measures(value))

    vars(init)["before_pypto_moe"] = stock_init
    WorkerBase.__init__ = init
