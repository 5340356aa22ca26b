"""A transformers MoE block as a source of weights.

A block's config is no guide to what it computes: families ignore fields, and fix others in their code. So sizes come
from the tensors, the activation is measured, and the routing is that of ours which reproduces the block in a `Trial`.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from pypto_moe.interfaces.layer.source import ALL, Gates, Projection, Source
from pypto_moe.interfaces.layer.transformers.block_tensors import BlockTensors
from pypto_moe.interfaces.layer.transformers.convention import result_ranks
from pypto_moe.interfaces.layer.transformers.experts import activation_of
from pypto_moe.interfaces.layer.transformers.trial import TOLERANCE, Trial
from pypto_moe.interfaces.model.activation import measure
from pypto_moe.interfaces.model.config import MoEConfig
from pypto_moe.interfaces.ops import checks
from pypto_moe.kernels.specs import SCORING_FUNCTIONS, Activation, Routing, usual_group_score


def _mlp_activation(mlp: torch.nn.Module) -> Activation | None:
    """With these weights, an MLP's input is (gate, up) and its output is their activation."""
    eye = torch.eye(2, dtype=torch.float64, device="cpu")
    weights = {"gate_proj": eye[:1], "up_proj": eye[1:], "gate_up_proj": eye, "down_proj": eye[:1, :1]}
    held = {f"{name}.weight": weight for name, weight in weights.items() if hasattr(mlp, name)}
    return measure(lambda rows: torch.func.functional_call(mlp, held, rows))


def _activations(twin: Any, tensors: BlockTensors) -> tuple[Activation, Activation]:
    """Those of the routed experts and of the shared one."""
    routed: Activation | None = Activation()  # unless the trial says otherwise
    if hasattr(twin.experts, "_apply_gate"):
        routed = activation_of(twin.experts)
    elif not tensors.is_stacked:
        routed = _mlp_activation(twin.experts[0])
    if routed is None:
        raise tensors.refusal("an activation other than SwiGLU or SiTU in its experts")
    shared = _mlp_activation(twin.get_submodule(tensors.shared)) if tensors.shared else routed
    if shared is None:
        raise tensors.refusal("an activation other than SwiGLU or SiTU in its shared expert")
    return routed, shared


def _counts(owners: list[torch.nn.Module], *names: str) -> list[int]:
    """The distinct positive values of these attributes."""
    values = (getattr(owner, name, None) for owner in owners for name in names)
    return list(dict.fromkeys(int(value) for value in values if hasattr(value, "__index__") and value))


def _routings(base: MoEConfig, owners: list[torch.nn.Module]) -> Iterator[MoEConfig]:
    """Each routing that our kernels have for the counts that the block holds."""
    groupings: list[dict[str, Any]] = [
        {"groups": groups, "kept_groups": kept, "group_score": score}
        for groups, kept in itertools.product(_counts(owners, "num_group", "n_group"), _counts(owners, "topk_group"))
        for score in (usual_group_score(base.has_bias), usual_group_score(not base.has_bias))
        if kept < groups < base.experts and base.experts % groups == 0
    ]
    for top_k, scoring, renormalize, grouping in itertools.product(
        _counts(owners, "top_k", "num_experts_per_tok"), SCORING_FUNCTIONS, (True, False), [*groupings, {}]
    ):
        routing = Routing(top_k=top_k, scoring=scoring, renormalize=renormalize, **grouping)
        if top_k <= base.experts // routing.groups * routing.kept_groups:
            yield dataclasses.replace(base, routing=routing)


def tensors_of(block: torch.nn.Module) -> BlockTensors:
    if hasattr(block.experts, "_apply_gate"):
        activation_of(block.experts)  # names a bias or a norm better than a list of tensors does
    return BlockTensors(block)


@torch.no_grad()
def read_block(block: torch.nn.Module, tensors: BlockTensors) -> tuple[MoEConfig, Any]:
    """The proved reading, and a sample of what the block returns."""
    trial, gates = Trial(block, tensors), tensors.gates()
    shared_width = tensors.matrix(None, "down_proj").shape[1] if tensors.shared else 0
    shared_experts, rest = divmod(shared_width, tensors.intermediate)
    activation, shared_activation = _activations(trial.twin, tensors)
    base = MoEConfig(
        hidden=tensors.hidden,
        experts=tensors.experts,
        routing=Routing(top_k=0),
        intermediate=tensors.intermediate,
        shared_experts=1 if rest else shared_experts,
        shared_intermediate=shared_width if rest else None,
        has_bias=gates.bias is not None,
        gated_shared=gates.shared_weight is not None,
        hash_vocabulary=0 if gates.tid2eid is None else len(gates.tid2eid),
        activation=activation,
        shared_activation=shared_activation,
    )
    try:
        result, from_router = trial.run()
    except (RuntimeError, TypeError, IndexError) as error:
        raise ValueError(f"{tensors.where} cannot be checked: on hidden states alone it raises {error!r}") from error
    out, *others = result if isinstance(result, tuple) else (result,)
    if (
        out.numel() != trial.x.numel()
        or len(others) != isinstance(result, tuple)
        or not all(map(trial.is_logits, others))
    ):
        raise tensors.refusal("other results than hidden states and router logits")

    router, least = block.get_submodule(tensors.router), math.inf
    for routing in _routings(base, [router, block]):
        distance, config = trial.fit(routing, out)
        if distance <= TOLERANCE:
            break
        least = min(least, distance)
    else:
        nearest = f" (the nearest of ours is {least:.1%} off in its worst token)" if least < math.inf else ""
        raise tensors.refusal(f"its own way to choose, weight or add up experts{nearest}")
    if trial.alters_logits(from_router):
        raise tensors.refusal("a cap or a scale on its router logits")
    return config, result


class TransformersBlock(Source):
    def __init__(self, block: torch.nn.Module) -> None:
        self.where = type(block).__name__
        if not isinstance(block, torch.nn.Module) or not isinstance(getattr(block, "experts", None), torch.nn.Module):
            raise TypeError(f"block must be the MoE block of a transformers model, with `experts`, got {self.where}")
        self.tensors = tensors_of(block)
        if any(tensor.is_meta for tensor in self.tensors.all.values()):
            raise ValueError("block must hold its weights, got tensors on the meta device")
        self.config, result = read_block(block, self.tensors)
        self.result_ranks = result_ranks(result)

    def _checked(self, name: str, tensor: Tensor) -> Tensor:
        if tensor.dtype not in checks.FLOAT:
            raise ValueError(f"{name} of {self.where} must be bf16, fp16 or fp32, got {tensor.dtype}")
        if not tensor.isfinite().all():
            raise ValueError(f"{name} of {self.where} must be finite, got NaN or Inf")
        return tensor

    def gates(self) -> Gates:
        gates = self.tensors.gates()
        for name, tensor in zip(self.tensors.gate_names, gates, strict=True):
            if name and tensor is not None and tensor is not gates.tid2eid:
                self._checked(name, tensor)
        return gates

    def projection(self, expert: int | None, name: str, part: slice = ALL) -> Projection:
        matrix = self.tensors.matrix(expert, name).T
        owner = "the shared expert" if expert is None else f"expert {expert}"
        rows, columns = (part, ALL) if name == "down_proj" else (ALL, part)
        if (scale := self.tensors.scale(expert, name)) is not None:
            return Projection(matrix[rows, columns], self._checked(f"the scale of {name} in {owner}", scale[columns]))
        return Projection(self._checked(f"{name} in {owner}", matrix[rows, columns]))
