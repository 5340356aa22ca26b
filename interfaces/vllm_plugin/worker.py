"""The steps that the plugin adds to a worker: after its load, before it sizes the KV cache, and before it captures."""

import time
from types import ModuleType
from typing import Any

from vllm import envs
from vllm.distributed import get_ep_group, get_tp_group

from pypto_moe.interfaces.runtime import environment
from pypto_moe.interfaces.runtime.log import logger
from pypto_moe.interfaces.serving import peers
from pypto_moe.interfaces.vllm_plugin import switches
from pypto_moe.interfaces.vllm_plugin.deployment import Deployment
from pypto_moe.interfaces.vllm_plugin.startup import Startup
from pypto_moe.interfaces.vllm_plugin.switches import Widening
from pypto_moe.interfaces.vllm_plugin.widening import follow_updates


def _agreeing_peers(config: Any, switched: str) -> peers.Peers | None:
    """The ranks of this pipeline stage, if all of them will take our steps."""
    if config.parallel_config.enable_elastic_ep:
        reason = "ranks that join by enable_elastic_ep could not be checked with the others"
    else:
        ranks = peers.Peers((get_ep_group() if config.model_config.is_moe else get_tp_group()).cpu_group)
        if ranks.all_arrive(peers.IN_STEP) and set(ranks.gather(switched)) == {switched}:
            return ranks
        reason = f"not every rank has this version and this {switches.VARIABLE}"
    logger.warning("pypto-moe replaces no MoE layer: %s.", reason)
    return None


def _add_checks(worker: Any, startup: Startup) -> None:
    stock_profile, stock_capture = worker.determine_available_memory, worker.compile_or_warm_up_model
    counted = 0

    def count_copies() -> None:
        """vLLM has measured its weights before the widened copies were made."""
        nonlocal counted
        before, counted = counted, startup.deployment.copied_bytes()
        worker.model_runner.model_memory_usage += counted - before

    def determine_available_memory() -> Any:
        reserve = startup.check()
        worker.requested_memory -= reserve
        count_copies()
        available = stock_profile()
        if reserve and worker.cache_config.kv_cache_memory_bytes:
            logger.warning(
                "pypto-moe: the KV cache has a fixed size. Leave %d MiB beside it for our launches, and the "
                "memory that the summary gives for our kernels and widened copies.",
                -(-reserve // 2**20),
            )
        return available

    def compile_or_warm_up_model() -> Any:
        startup.choose()
        count_copies()
        startup.deployment.log_summary(startup.cost())
        return stock_capture()

    worker.determine_available_memory = determine_available_memory
    worker.compile_or_warm_up_model = compile_or_warm_up_model


def attach(
    worker: Any, release: ModuleType, wanted: tuple[str, ...], measures: bool, widening: Widening = Widening.NEVER
) -> None:
    stock_load = worker.load_model
    key = " ".join([environment.sources(), *wanted])

    def load_model(*args: Any, **kwargs: Any) -> None:
        began = time.monotonic()
        # Before the load, when the ranks have just formed their groups and none is far behind.
        ranks = _agreeing_peers(worker.vllm_config, f"{key} {measures} {widening}")
        if ranks:
            # vLLM keys its compiled graphs by these variables. A graph without the gates that we move must never
            # serve a stock layer.
            envs.environment_variables[switches.VARIABLE] = lambda: key
            if getattr(envs, "VLLM_ENABLE_STARTUP_PLAN", False):
                logger.info("pypto-moe turns VLLM_ENABLE_STARTUP_PLAN off: a stored KV cache size leaves us no room.")
                vars(envs)["VLLM_ENABLE_STARTUP_PLAN"] = False
        stock_load(*args, **kwargs)
        if ranks:
            worker.pypto_moe = Deployment(worker, release, wanted, widening)
            if worker.pypto_moe.copies:
                follow_updates(worker, worker.pypto_moe.copies)
            _add_checks(worker, Startup(worker.pypto_moe, ranks, measures, began))

    worker.load_model = load_model
