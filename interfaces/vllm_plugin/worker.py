"""The two steps that the plugin adds to a worker: replacing layers after the load, and warming up before capture."""

import functools
import logging
from importlib import metadata
from typing import Any

import torch
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.fused_moe import FusedMoE

import pypto_moe
from pypto_moe.interfaces.vllm_plugin.layout import Layout
from pypto_moe.interfaces.vllm_plugin.log import logger
from pypto_moe.interfaces.vllm_plugin.plan import Replacement, plan_block
from pypto_moe.interfaces.vllm_plugin.summary import summary
from pypto_moe.interfaces.vllm_plugin.takeover import Takeover


def replace_layers(model: torch.nn.Module, wanted: tuple[str, ...], config: Any) -> list[Takeover]:
    layout = Layout.of(config)
    # vLLM lists every MoE layer that it has built, and LoRA moves them one level down in the model.
    layers = {
        name: m for name, m in config.compilation_config.static_forward_context.items() if isinstance(m, FusedMoE)
    }
    blocks = {child: parent for parent in model.modules() for child in parent.children()}
    plans = {
        name: plan_block(blocks[layer], wanted, config, layout)
        if layer in blocks
        else Replacement(notes=("it belongs to the draft model",))
        for name, layer in layers.items()
    }
    takeovers = {name: Takeover(blocks[layers[name]], plan.ops) for name, plan in plans.items() if plan.ops}
    if get_tp_group().rank_in_group == 0:
        logger.log(logging.INFO if takeovers else logging.WARNING, "%s", summary(plans))
    return list(takeovers.values())


@torch.inference_mode()
def warm_up(takeovers: list[Takeover], config: Any) -> None:
    """Compile each kernel for every batch that can come. Layers of the same shapes share their kernels."""
    layout = Layout.of(config)
    batches = [layout.max_tokens, *(config.compilation_config.cudagraph_capture_sizes or ())]
    kinds = {(t.ops, *((p.shape, p.dtype) for p in t.block.parameters())): t for t in takeovers}
    for takeover in kinds.values():
        example = takeover.ours.example()
        logits_dtype = takeover.gate(example).dtype
        for op in takeover.ops:
            counts = {count for batch in batches for count in layout.tokens_seen(op, batch)}
            rehearse = functools.partial(takeover.ours.rehearse, op, logits_dtype=logits_dtype)
            pypto_moe.warmup(rehearse, example, max_tokens=max(counts), tokens=counts)


def attach(worker: Any, wanted: tuple[str, ...]) -> None:
    stock_load, stock_capture = worker.load_model, worker.compile_or_warm_up_model
    takeovers: list[Takeover] = []

    def load_model(*args: Any, **kwargs: Any) -> None:
        # vLLM keys its compiled graphs by this dict, and multimodal models copy it as they load.
        # A graph without the gates that we move must never serve a stock layer.
        worker.vllm_config.additional_config["pypto_moe"] = [metadata.version("pypto-moe"), *wanted]
        stock_load(*args, **kwargs)
        takeovers[:] = replace_layers(worker.get_model(), wanted, worker.vllm_config)

    def compile_or_warm_up_model() -> Any:
        if takeovers:
            warm_up(takeovers, worker.vllm_config)
        return stock_capture()

    worker.load_model, worker.compile_or_warm_up_model = load_model, compile_or_warm_up_model
