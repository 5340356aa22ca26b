"""The steps that the plugin adds to a worker: after its load, before it sizes the KV cache, and before it captures."""

import time
from datetime import timedelta
from types import ModuleType
from typing import Any

from vllm import envs
from vllm.distributed import get_ep_group, get_tp_group

from pypto_moe.interfaces.runtime import environment
from pypto_moe.interfaces.runtime.log import logger
from pypto_moe.interfaces.serving import peers
from pypto_moe.interfaces.serving.summary import layer_names
from pypto_moe.interfaces.serving.trial import Unfit
from pypto_moe.interfaces.vllm_plugin import model_code, switches
from pypto_moe.interfaces.vllm_plugin.deployment import Deployment
from pypto_moe.interfaces.vllm_plugin.startup import Startup
from pypto_moe.interfaces.vllm_plugin.switches import Widening
from pypto_moe.interfaces.vllm_plugin.weight_updates import follow_updates


def _agreeing_peers(config: Any, switched: str, patience: timedelta) -> peers.Peers:
    """The ranks of this pipeline stage. Raises Unfit unless all of them will take our steps."""
    if config.parallel_config.enable_elastic_ep:
        raise Unfit("ranks that join by enable_elastic_ep could not be checked with the others")
    ranks = peers.Peers((get_ep_group() if config.model_config.is_moe else get_tp_group()).cpu_group)
    if not ranks.all_arrive(patience) or set(ranks.gather(switched)) != {switched}:
        raise Unfit(f"not every rank has this version and this {switches.VARIABLE}")
    return ranks


def _avoid_stock_caches(key: str) -> None:
    """Keep vLLM from using what it has stored in a stock run, and a stock run from using what it stores now."""
    # vLLM keys its compiled graphs by these variables, and not by the model's class. Ours lack the gates that we move.
    envs.environment_variables[switches.VARIABLE] = lambda: key
    if getattr(envs, "VLLM_ENABLE_STARTUP_PLAN", False):
        logger.info("pypto-moe turns VLLM_ENABLE_STARTUP_PLAN off: a stored KV cache size leaves us no room.")
        vars(envs)["VLLM_ENABLE_STARTUP_PLAN"] = False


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
    """`wanted` is empty if only blocks that the model's code fuses are to be served."""
    stock_load = worker.load_model
    key = " ".join([environment.sources(), *wanted])
    switched = f"{key} {measures} {widening}"

    def load_model(*args: Any, **kwargs: Any) -> None:
        began, ranks = time.monotonic(), None
        if wanted:
            try:  # before the load, when the ranks have just formed their groups and none is far behind
                ranks = _agreeing_peers(worker.vllm_config, switched, peers.IN_STEP)
                _avoid_stock_caches(key)
            except Unfit as reason:
                logger.warning("pypto-moe replaces no MoE layer: %s.", reason)
        with model_code.loading():
            stock_load(*args, **kwargs)
        if fused := list(model_code.fused_blocks(worker.get_model())):
            try:
                ranks = ranks or _agreeing_peers(worker.vllm_config, switched, peers.APART)
            except Unfit as reason:
                raise model_code.refusal(layer_names(fused), reason) from None
            _avoid_stock_caches(" ".join([key, *fused]))  # in time, since vLLM compiles at the model's first call
        if ranks:
            worker.pypto_moe = Deployment(worker, release, wanted, widening)
            if worker.pypto_moe.copies:
                follow_updates(worker, worker.pypto_moe.copies)
            _add_checks(worker, Startup(worker.pypto_moe, ranks, measures, began))

    worker.load_model = load_model
