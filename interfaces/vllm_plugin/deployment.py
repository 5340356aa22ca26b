"""The MoE layers of one worker: those that we have taken over, and why not the others."""

import logging
import os
from types import ModuleType
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import get_tp_group

from pypto_moe.interfaces.runtime import environment
from pypto_moe.interfaces.runtime.log import logger
from pypto_moe.interfaces.serving.summary import LayerReport, layer_names, summary
from pypto_moe.interfaces.serving.trial import Unfit
from pypto_moe.interfaces.vllm_plugin.exchange import Exchange
from pypto_moe.interfaces.vllm_plugin.model_code import ModelCode, fused_blocks, refusal
from pypto_moe.interfaces.vllm_plugin.plan import plan_layer, plan_model_code
from pypto_moe.interfaces.vllm_plugin.switches import Widening
from pypto_moe.interfaces.vllm_plugin.takeover import Takeover

PARALLELISM = ("tensor_parallel_size", "data_parallel_size", "prefill_context_parallel_size", "nnodes")
SWITCHES = ("enable_expert_parallel", "enable_eplb", "all2all_backend")


class Deployment:
    def __init__(self, worker: Any, release: ModuleType, wanted: tuple[str, ...], widening: Widening) -> None:
        self.config, self.release, self.widening = worker.vllm_config, release, widening
        self.takeovers: list[Takeover] = []
        self.left_stock: dict[str, LayerReport] = {}
        blocks = {child: parent for parent in worker.get_model().modules() for child in parent.children()}
        fused = fused_blocks(worker.get_model())
        codes = {module: code for code in fused.values() for module in code.block.modules()}
        for name, code in fused.items():
            if (count := sum(isinstance(module, release.MODULE) for module in code.block.modules())) != 1:
                raise refusal(layer_names([name]), f"its block must hold one of vLLM's MoE layers, and holds {count}")
        # vLLM lists every MoE layer that it has built, and LoRA moves them one level down in the model.
        for name, module in self.config.compilation_config.static_forward_context.items():
            if isinstance(module, release.MODULE):
                self._take_over(name, module, blocks.get(module), codes.get(module), wanted)
        self.copies = [takeover.copy for takeover in self.takeovers if takeover.copy]

    @torch.no_grad()
    def _take_over(self, name: str, module: Any, block: Any, code: ModelCode | None, wanted: tuple[str, ...]) -> None:
        try:
            if block is None:
                raise Unfit("it belongs to the draft model")
            if not (code or wanted):
                raise Unfit("the model's code does not fuse it")
            with set_current_vllm_config(self.config):
                layer = self.release.StockLayer(module)
                exchange = Exchange(self.release, self.config, layer)
                if code:
                    plan = plan_model_code(code, layer, exchange)
                else:
                    plan = plan_layer(block, layer, wanted, exchange, self.widening)
                if plan.ops:
                    return self.takeovers.append(Takeover(name, layer, plan, exchange))
        except Exception as error:  # a model that we have never seen must still start
            reason = str(error) if isinstance(error, Unfit) else f"it could not be examined: {error!r}"
            if code:
                raise refusal(layer_names([name]), reason) from error
            self.left_stock[name] = LayerReport((), (reason,))
            return
        self.left_stock[name] = LayerReport((), tuple(plan.notes))

    def copied_bytes(self) -> int:
        return sum(copy.nbytes for copy in self.copies)

    def settings(self) -> dict[str, Any]:
        """Those of vLLM that a layer's time depends on."""
        config = self.config
        return {
            "versions": {name: environment.installed(name) for name in ("vllm", "vllm-ascend")},
            "variables": {name: value for name, value in os.environ.items() if name.startswith("VLLM_ASCEND_")},
            "parallelism": {name: getattr(config.parallel_config, name) for name in (*PARALLELISM, *SWITCHES)},
            "max_num_seqs": config.scheduler_config.max_num_seqs,  # it decides which batches travel by MC2
            "additional_config": config.additional_config,
        }

    def log_summary(self, cost: str = "") -> None:
        reports = {takeover.name: takeover.report() for takeover in self.takeovers}
        if get_tp_group().rank_in_group == 0:
            level = logging.INFO if any(report.ops for report in reports.values()) else logging.WARNING
            logger.log(level, "%s", "\n".join(filter(None, [summary(reports | self.left_stock), cost])))
