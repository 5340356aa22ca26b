"""What `fused_experts` adds for the interpreter: checks of values, and launches that fit its memory.

For each loop trip, the interpreter keeps about four copies of every tensor that the trip touches, such as the weights
of all experts. So a large launch is handed a few experts at a time. The kernel and its result stay the same.
"""

import torch
from torch import Tensor

from pypto_moe.interfaces.ops import common
from pypto_moe.interfaces.runtime import dispatch
from pypto_moe.interfaces.runtime.cpu import host
from pypto_moe.interfaces.runtime.launch import Launch
from pypto_moe.kernels.config import COMBINE_BLOCK, Experts, Plan

COMFORTABLE_BYTES = 1 << 30
LAYERS = slice(1, 7)  # the weights and scales among both kernels' tensors


def local_ids(ids: Tensor, expert_map: Tensor | None, expert_mask: Tensor | None, num_experts: int) -> Tensor:
    """Check all three, and return each slot's local expert, or -1."""
    if expert_mask is not None:
        common.require_values_within("expert_mask", expert_mask, 0, 1)
        if (marked := int(expert_mask.sum())) > num_experts:
            raise ValueError(f"expert_mask must mark at most the {num_experts} local experts, got {marked}")
        expert_map = expert_mask.cumsum(0) * expert_mask - 1
    elif expert_map is not None:
        common.require_values_within("expert_map", expert_map, -1, num_experts - 1)
    common.require_values_within("topk_ids", ids, -1, (num_experts if expert_map is None else len(expert_map)) - 1)
    return ids if expert_map is None else torch.where(ids < 0, -1, expert_map[ids.long()])


def _trip_bytes(w13: Tensor, w2: Tensor, experts: Experts, given: int, block: int, rows: int) -> float:
    """One block of one expert, in a launch with `given` experts and `rows` rows of inputs and results."""
    hidden, each = w13.shape[1], w13[0].nbytes + w2[0].nbytes
    unpacking = 100 if experts.weights == "fp8_bytes" else 10 if experts.is_widened else 0
    return (4.5 * given + unpacking) * each + (8 * rows + 80 * block) * hidden


def require_memory(local: Tensor, w13: Tensor, w2: Tensor, experts: Experts, block: int, capacity: int) -> None:
    """Refuse a call that does not fit even in the smallest launches."""
    for piece in local.split(capacity):
        tokens, top_k = piece.shape
        if block == 1:  # the decode path: a token at a time
            used = int((piece >= 0).sum(1).max())
            needed = used * _trip_bytes(w13, w2, experts, used, 1, top_k)
        else:  # an expert at a time
            rows = tokens * (top_k + 2) + min(len(w13), piece.numel()) * block
            blocks = -(-int((piece + 1).flatten().bincount(minlength=2)[1:].max()) // block)
            combining = (sum(divmod(tokens, COMBINE_BLOCK)) * 4 * rows + 24 * piece.numel()) * w13.shape[1]
            needed = blocks * _trip_bytes(w13, w2, experts, 1, block, rows) + combining
        host.require_memory("fused_experts", needed)


def _only(launch: Launch, chosen: list[int]) -> list[Tensor]:
    tensors = list(launch.tensors)
    absent = dispatch.placeholder(tensors[0].device)
    tensors[LAYERS] = [t if t is absent else torch.stack([t[e] for e in chosen]) for t in tensors[LAYERS]]
    return tensors


def run_decode(launch: Launch, local: Tensor) -> None:
    (plan, experts, tiling), w13, w2 = launch.config, launch.tensors[1], launch.tensors[4]
    if (local >= 0).sum() * _trip_bytes(w13, w2, experts, len(w13), 1, 0) <= COMFORTABLE_BYTES:
        return dispatch.run(launch)
    for token, own in enumerate(local):
        chosen = own[own >= 0].unique().tolist() or [0]
        x, *layers, weights, _, absent, slot_results, out = _only(launch, chosen)
        ids = torch.tensor([[chosen.index(e) if e >= 0 else -1 for e in own.tolist()]], dtype=torch.int32)
        row = slice(token, token + 1)
        tensors = x[row], *layers, weights[row], ids, absent, slot_results, out[row]
        config = Plan(len(chosen), False, plan.block), experts, tiling
        dispatch.run(launch._replace(tensors=tensors, config=config))


def run_sorted(launch: Launch) -> None:
    """Each launch adds its experts' rows to `results`, so the last one combines them all."""
    (experts, tiling), (x, w13, _, _, w2, *_, ranks, _, ends, _, results, _) = launch.config, launch.tensors
    blocks = (ends[0].diff() // tiling.block).tolist()

    def fits(group: list[int], given: int) -> bool:
        trip = _trip_bytes(w13, w2, experts, given, tiling.block, len(x) + len(results))
        return sum(blocks[expert] for expert in group) * trip <= COMFORTABLE_BYTES

    busy = [expert for expert, count in enumerate(blocks) if count] or [0]
    if fits(busy, len(w13)):
        return dispatch.run(launch)
    groups = [busy[:1]]
    for expert in busy[1:]:
        if fits([*groups[-1], expert], len(groups[-1]) + 1):
            groups[-1].append(expert)
        else:
            groups.append([expert])
    for group in groups:
        tensors, columns = _only(launch, group), [group[0], *(expert + 1 for expert in group)]
        tensors[8] = torch.nn.functional.pad(ranks[:, columns], (0, ranks.shape[1] - len(columns)))
        tensors[10] = ends[:, columns]
        dispatch.run(launch._replace(tensors=tuple(tensors), outputs=(*launch.scratch, *launch.outputs), scratch=()))
