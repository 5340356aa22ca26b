"""A model's sizes and routing, from the MoE block that transformers builds for its `config.json`."""

import contextlib
import functools
import importlib
import json
from typing import Any

import torch

from pypto_moe.interfaces.layer.transformers.block import read_block, tensors_of
from pypto_moe.interfaces.model.config import MoEConfig
from pypto_moe.interfaces.runtime.log import warn_once


def _with_infinities(value: dict[str, Any]) -> Any:
    """JSON has no infinity, so transformers writes {"__float__": "Infinity"}."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


def _config_class(model_type: object) -> Any:
    try:
        import transformers
    except ImportError:
        raise ValueError(f"model_type {model_type!r} needs transformers: pip install transformers") from None
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"model_type {model_type!r} is known neither to pypto-moe nor to transformers {transformers.__version__}"
        )
    return transformers.CONFIG_MAPPING[model_type]


def _is_block(module: torch.nn.Module) -> bool:
    return isinstance(getattr(module, "experts", None), torch.nn.Module)


def _build(config: Any) -> torch.nn.Module:
    """The language model, or its MoE block alone if the config lacks a field that only the rest needs."""
    # AutoModel does not know the language models inside several multimodal ones.
    module = importlib.import_module(type(config).__module__.replace(".configuration_", ".modeling_"))
    classes = {name: kind for name, kind in vars(module).items() if not name.endswith("PreTrainedModel")}
    models = [name for name, kind in classes.items() if getattr(kind, "config_class", None) is type(config)]
    try:
        return classes[min(models, key=lambda name: not name.endswith("Model"))](config)
    except Exception:
        for name in (name for name in classes if name.lower().endswith(("moe", "moeblock"))):
            with contextlib.suppress(Exception):
                if _is_block(block := classes[name](config)):
                    return block
        raise


def _first_block(document: dict[str, Any]) -> torch.nn.Module:
    """On the meta device, so that its weights take no memory."""
    config_class = _config_class(model_type := document.get("model_type"))
    try:
        with torch.device("meta"):
            model = _build(config_class.from_dict(document).get_text_config())
    except Exception as error:  # a bad field can raise anything in a constructor
        raise ValueError(f"transformers cannot build this {model_type} model: {error!r}") from error
    place = next((name for name, module in model.named_modules() if _is_block(module)), None)
    if place is None:
        raise ValueError(f"this {model_type} model has no MoE block with `experts`")
    parent = model.get_submodule(place.rpartition(".")[0])
    if place and any(name.startswith("shared") and weight.numel() for name, weight in parent.named_parameters()):
        warn_once(f"{model_type} keeps its shared expert outside its MoE block, so --model leaves that expert out.")
    return model.get_submodule(place)


@functools.cache  # a command asks once for each token count, and this takes seconds
def block_config(text: str) -> MoEConfig:
    """That of the first MoE block of the model whose `config.json` has this text."""
    block = _first_block(json.loads(text, object_hook=_with_infinities))
    tensors = tensors_of(block)
    # The trial draws narrow experts of its own, so only the other tensors need memory.
    zeros = {
        name: torch.zeros_like(tensor, device="cpu")
        for name, tensor in tensors.all.items()
        if name not in tensors.in_experts or not tensor.numel()
    }
    block.load_state_dict(zeros, strict=False, assign=True)
    return read_block(block, tensors_of(block))[0]
