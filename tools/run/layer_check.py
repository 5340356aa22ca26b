"""Runs one layer of a checkpoint on our kernels, beside its unquantised maths."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pypto_moe import MoELayer, reference
from pypto_moe.interfaces.layer.shard import Shard
from pypto_moe.interfaces.layer.source import PROJECTIONS, Source
from pypto_moe.interfaces.model.comparison import row_error
from pypto_moe.tools.workloads import accuracy
from pypto_moe.tools.workloads.accuracy import Accuracy, Error

# W8A8 alone costs about 4% on random weights, and more on those with outliers.
TOLERANCES = {"w8a8": 0.1, None: 0.02}
MOST_WEIGHTS_IN_THE_INTERPRETER = 1 << 29


class LayerCheck(NamedTuple):
    errors: Accuracy
    agreeing_tokens: int  # that chose the same experts as the unquantised router
    load: list[int]  # tokens for each expert


def _expert(source: Source, expert: int | None, x: Tensor) -> Tensor:
    gate, up, down = (source.projection(expert, name).as_float().float() for name in PROJECTIONS)
    activation = source.config.shared_activation if expert is None else source.config.activation
    return reference.activate(torch.cat([x @ gate, x @ up], 1), activation) @ down


def unquantised_routing(source: Source, x: Tensor, input_ids: Tensor | None) -> tuple[Tensor, Tensor]:
    gates = source.gates()
    by_id: dict[str, Any] = {} if gates.tid2eid is None else {"tid2eid": gates.tid2eid, "input_ids": input_ids}
    logits = reference.gate(x, gates.weight)
    return reference.select_experts(
        logits, e_score_correction_bias=gates.bias, **source.config.routing.keywords(), **by_id
    )


def unquantised(source: Source, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    """The experts in fp32. One is in memory at a time."""
    out = _expert(source, None, x) if source.config.shared_experts else torch.zeros_like(x)
    if (shared_gate := source.gates().shared_weight) is not None:
        out *= torch.sigmoid(x @ shared_gate.float().T)
    for expert in ids.unique().tolist():
        token, slot = (ids == expert).nonzero(as_tuple=True)
        out.index_add_(0, token, weights[token, slot, None] * _expert(source, expert, x[token]))
    return out


def _pieces(source: Source) -> int:
    """How many expert-parallel ranks, run one after another, fit the interpreter's memory."""
    experts, each = source.config.experts, 3 * source.config.hidden * source.config.intermediate
    fitting = (
        n for n in range(1, experts) if experts % n == 0 and experts // n * each <= MOST_WEIGHTS_IN_THE_INTERPRETER
    )
    return next(fitting, experts)


def check_layer(
    source: Source,
    quant: str | None,
    tokens: int,
    seed: int,
    npu: torch.device | None,
    track: Callable[[range], Iterable[int]],
) -> LayerCheck:
    config, pieces = source.config, 1 if npu else _pieces(source)
    generator, place = torch.Generator().manual_seed(seed), npu or "cpu"
    x = torch.randn(tokens, config.hidden, generator=generator).to(place)
    input_ids = torch.randint(config.hash_vocabulary or 1, (tokens,), generator=generator)
    total = torch.zeros_like(x)
    for rank in track(range(pieces)):
        layer = MoELayer(source, quant, Shard(rank, pieces, "expert"), device=npu)
        if rank == 0:
            x = x.to(layer.dtype)
            weights, ids, shared = layer.route(x, input_ids.to(place))
            total += 0 if shared is None else shared
        total += layer.routed(x, weights, ids)

    x, ids, gates = x.cpu().float(), ids.cpu(), source.gates()
    wanted = unquantised_routing(source, x, input_ids)
    agree = (ids.sort().values == wanted[1].sort().values).all(1)
    error = row_error(total.cpu()[agree], unquantised(source, x, *wanted)[agree])
    logits, options = reference.gate(x, gates.weight), config.routing.keywords() | {"tid2eid": gates.tid2eid}
    errors = accuracy.routing(logits, gates.bias, options, (weights, ids), wanted)
    load = ids.flatten().bincount(minlength=config.experts).tolist()
    return LayerCheck(errors | {"layer": Error(error, TOLERANCES[quant])}, int(agree.sum()), load)
