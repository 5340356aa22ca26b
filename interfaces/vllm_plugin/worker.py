"""The steps that the plugin adds to a worker: replacing layers after the load, and warming up before capture."""

from importlib import metadata
from types import ModuleType
from typing import Any

from vllm import envs

from pypto_moe.interfaces.vllm_plugin import switches
from pypto_moe.interfaces.vllm_plugin.deployment import Deployment


def attach(worker: Any, release: ModuleType, wanted: tuple[str, ...], measures: bool) -> None:
    stock_load, stock_capture = worker.load_model, worker.compile_or_warm_up_model
    # vLLM keys its compiled graphs by these variables. A graph without the gates that we move must never serve a
    # stock layer.
    key = " ".join([metadata.version("pypto-moe"), *wanted])
    envs.environment_variables[switches.VARIABLE] = lambda: key

    def load_model(*args: Any, **kwargs: Any) -> None:
        stock_load(*args, **kwargs)
        worker.pypto_moe = Deployment(worker, release, wanted, measures)

    def compile_or_warm_up_model() -> Any:
        deployment = worker.pypto_moe
        captured = deployment.config.compilation_config.cudagraph_capture_sizes or ()
        for takeover, *_ in deployment.kinds().values():
            takeover.warm_up([takeover.layout.max_tokens, *captured], takeover.ways[0])
        deployment.log_summary()
        return stock_capture()

    worker.load_model, worker.compile_or_warm_up_model = load_model, compile_or_warm_up_model
