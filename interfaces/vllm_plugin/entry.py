"""The `vllm.general_plugins` entry point. vLLM calls it in every process, so it imports as little as it can."""

import functools
import importlib
import logging
import os
from importlib import metadata
from typing import Any

from pypto_moe.interfaces.runtime.log import logger
from pypto_moe.interfaces.vllm_plugin import switches

TRIED = ("0.23.0", "0.30.0", "0.35.0")  # of vllm-ascend, with their release candidates and post-releases


def _attach(worker: Any, value: str) -> None:
    try:
        version = metadata.version("vllm-ascend")
        release = importlib.import_module(f"{__package__}.releases").find()
        from pypto_moe.interfaces.vllm_plugin.worker import attach

        attach(worker, release, switches.parse(value), switches.measures(value), switches.widening(value))
    except Exception as error:  # whatever a vendor's build has renamed, its server must start
        logger.warning("pypto-moe replaces no MoE layer: %s.", error)
        return
    if not version.startswith(TRIED):
        logger.warning("pypto-moe is untried with vllm-ascend %s. Its self-check decides whether it serves.", version)


def _log_through_vllm() -> None:
    theirs = logging.getLogger("vllm.pypto_moe")  # under "vllm", it gets vLLM's handler and level
    forward = logging.Handler()
    vars(forward)["emit"] = theirs.handle
    forward.addFilter(lambda record: theirs.isEnabledFor(record.levelno))  # vLLM 0.35 sets its level after we load
    logger.handlers, logger.propagate = [forward], False
    logger.setLevel(logging.DEBUG)


def register() -> None:
    """Touches no worker unless `PYPTO_MOE_VLLM` is on."""
    _log_through_vllm()  # also for model code that calls our ops itself
    if switches.parse(os.environ.get(switches.VARIABLE, "")):
        register_vllm()


def register_vllm() -> None:
    """Have each vLLM worker of this process hand its MoE layers over once it has loaded them.

    A model that uses `fuse_vllm_block` calls this from its `vllm.general_plugins` entry point. Other models stay as
    they are, unless `PYPTO_MOE_VLLM` is on.
    """
    from vllm import envs

    _log_through_vllm()
    value = os.environ.get(switches.VARIABLE, "")
    if switches.parse(value):
        envs.environment_variables[switches.VARIABLE] = lambda: value  # Ray's workers get only those that vLLM lists

    # Ascend's own worker class cannot be imported this early, nor in a process without an NPU.
    from vllm.v1.worker.worker_base import WorkerBase

    stock_init = getattr(WorkerBase.__init__, "before_pypto_moe", WorkerBase.__init__)

    @functools.wraps(stock_init)
    def init(worker: Any, *args: Any, **kwargs: Any) -> None:
        stock_init(worker, *args, **kwargs)
        _attach(worker, value)

    vars(init)["before_pypto_moe"] = stock_init
    WorkerBase.__init__ = init
