"""Finds the gate of an MoE layer by watching its block at work."""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pypto_moe.interfaces.serving.trial import Unfit
from pypto_moe.interfaces.vllm_plugin.layer import Layer, swapped
from pypto_moe.interfaces.vllm_plugin.probing import probe_tokens, require_close


def _result(output: Any) -> Any:
    """vLLM's linear layers may return their bias too."""
    return output[0] if isinstance(output, tuple) else output


class Gate(NamedTuple):
    module: Any
    dtype: torch.dtype  # of the hidden states that it is given
    returns_pair: bool

    def __call__(self, x: Tensor) -> Tensor:
        return _result(type(self.module).forward(self.module, x.to(self.dtype)))

    def silence(self) -> None:
        """Make the block's own call free. The layer never reads what it returns."""
        module = self.module
        module.forward = (lambda x: (module.weight, None)) if self.returns_pair else (lambda x: module.weight)


def _watch(block: Any, layer: Layer, gate: Any, x: Tensor) -> Tensor:
    """What the block gives `gate`, provided that the result serves as the layer's logits and as nothing else."""
    logits, inputs, calls = object(), [], []  # any other use of a bare object fails
    returns_pair = isinstance(gate(x.to(gate.weight.dtype)), tuple)

    def run_gate(given: Tensor) -> Any:
        inputs.append(given)
        return (logits, None) if returns_pair else logits

    def run_layer(hidden_states: Tensor, router_logits: Any, **_: Any) -> Tensor:
        calls.append(router_logits is logits and torch.equal(inputs[0].float(), hidden_states.float()))
        return hidden_states

    with swapped(vars(gate), "forward", run_gate), swapped(vars(layer.module), "forward", run_layer):
        block(x)
    if calls != [True] or len(inputs) != 1:
        raise Unfit
    return inputs[0]


def _in_block(block: Any, layer: Layer, x: Tensor) -> tuple[Any, Tensor]:
    for child in block.children():
        weight = getattr(child, "weight", None)
        if isinstance(weight, Tensor) and weight.dim() == 2 and weight.is_floating_point():
            with contextlib.suppress(Exception):  # a block of any model may fail in any way
                return child, _watch(block, layer, child, x)
    raise Unfit(f"{type(block).__name__} does not take its logits straight from a floating-point gate")


def find_gate(block: Any, layer: Layer) -> Gate:
    """The module that turns the layer's hidden states into its logits, if it is a product with its weight."""
    x = probe_tokens(layer, layer.hidden)
    module, given = (layer.own_gate, x) if layer.own_gate is not None else _in_block(block, layer, x)
    weight = module.weight
    if not weight.is_floating_point() or weight.shape[1:] != x.shape[1:]:
        raise Unfit(f"the gate's weight is {weight.dtype} {list(weight.shape)}, not floating-point [E, {x.shape[1]}]")
    output = module(given)
    require_close(_result(output), given.float() @ weight.float().T, "the gate is not a plain product with its weight")
    return Gate(module, given.dtype, isinstance(output, tuple))
