"""The MoE layers of one worker: those that we have taken over, and why not the others."""

import logging
from types import ModuleType
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import get_tp_group

from pypto_moe.interfaces.vllm_plugin.layout import Layout
from pypto_moe.interfaces.vllm_plugin.log import logger
from pypto_moe.interfaces.vllm_plugin.plan import plan_layer
from pypto_moe.interfaces.vllm_plugin.probing import Unfit
from pypto_moe.interfaces.vllm_plugin.summary import Outcome, summary
from pypto_moe.interfaces.vllm_plugin.takeover import Takeover


class Deployment:
    def __init__(self, worker: Any, release: ModuleType, wanted: tuple[str, ...]) -> None:
        self.config, self.release = worker.vllm_config, release
        self.takeovers: list[Takeover] = []
        self.left_stock: dict[str, Outcome] = {}
        blocks = {child: parent for parent in worker.get_model().modules() for child in parent.children()}
        # vLLM lists every MoE layer that it has built, and LoRA moves them one level down in the model.
        for name, module in self.config.compilation_config.static_forward_context.items():
            if isinstance(module, release.MODULE):
                self._take_over(name, module, blocks.get(module), wanted)

    @torch.no_grad()
    def _take_over(self, name: str, module: Any, block: Any, wanted: tuple[str, ...]) -> None:
        try:
            if block is None:
                raise Unfit("it belongs to the draft model")
            with set_current_vllm_config(self.config):
                layer = self.release.StockLayer(module)
                layout = Layout(self.release, self.config, layer)
                plan = plan_layer(block, layer, wanted, layout)
        except Exception as error:  # a model that we have never seen must still start
            reason = str(error) if isinstance(error, Unfit) else f"it could not be examined: {error!r}"
            self.left_stock[name] = Outcome((), (reason,))
            return
        if plan.ops:
            self.takeovers.append(Takeover(name, layer, plan, layout))
        else:
            self.left_stock[name] = Outcome((), tuple(plan.notes))

    def log_summary(self) -> None:
        outcomes = {takeover.name: Outcome(takeover.ops, tuple(takeover.notes)) for takeover in self.takeovers}
        if get_tp_group().rank_in_group == 0:
            level = logging.INFO if any(takeover.ops for takeover in self.takeovers) else logging.WARNING
            logger.log(level, "%s", summary(outcomes | self.left_stock))
