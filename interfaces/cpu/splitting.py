"""Cuts a launch into pieces that fit the interpreter's memory: a few tokens, or a few experts, at a time.

The pieces run the same kernel, in order, and give the same result.
"""

from dataclasses import replace

import torch

from pypto_moe.interfaces.cpu import estimates
from pypto_moe.interfaces.runtime.launch import Launch
from pypto_moe.kernels import catalog

# The interpreter keeps every intermediate, about 60 bytes for each element of the widest per-token tensor.
MAX_ELEMENTS_AT_ONCE = 4 << 20
COMFORTABLE_BYTES = 1 << 30


def _by_tokens(launch: Launch, step: int) -> list[Launch]:
    cut = {name: tensor for name, tensor in launch.having().items() if name in launch.kernel.per_token}
    return [
        launch.with_tensors(**{name: tensor[start : start + step] for name, tensor in cut.items()})
        for start in range(0, len(launch.first), step)
    ]


def _with_experts(launch: Launch, chosen: list[int]) -> Launch:
    stacks = {name: tensor for name, tensor in launch.having().items() if name in launch.kernel.per_expert}
    tensors = {name: torch.stack([stack[e] for e in chosen]) for name, stack in stacks.items()}
    if "w13_wide" in launch.tensors:  # room for one expert
        tensors |= {f"{name}_wide": launch.tensors[f"{name}_wide"][: stacks[name].shape[1]] for name in ("w13", "w2")}
    return launch.with_tensors(**tensors)


def _own_experts(token: Launch) -> Launch:
    """A decode launch of one token, with only the experts that it uses."""
    local = estimates.local_experts(token)
    chosen = local[local >= 0].unique()
    ids = torch.where(local < 0, -1, torch.searchsorted(chosen, local)).int()
    return _with_experts(token, chosen.tolist() or [0]).with_tensors(topk_ids=ids, expert_map=None)


def _with_plan(launch: Launch, group: list[int]) -> Launch:
    """A sorted launch with only these experts, which are renumbered in its plan."""
    plan, columns = launch.tensors, [group[0], *(expert + 1 for expert in group)]
    piece = _with_experts(launch, group).with_tensors(ends=plan["ends"][:, columns])
    if not launch.options["blocks"].is_listed:
        ranks = plan["ranks"]
        return piece.with_tensors(ranks=torch.nn.functional.pad(ranks[columns], (0, 0, 0, len(ranks) - len(columns))))
    # Its last trip may run on into the blocks of the next piece, which writes them again.
    own = torch.searchsorted(torch.tensor(group), plan["block_experts"]).clamp(max=len(group) - 1).int()
    return piece.with_tensors(block_experts=own, w2_scale=plan["w2_scale"])  # only the sums read those scales


def _by_experts(launch: Launch) -> list[Launch]:
    """Each piece adds its experts' rows to `results`, so the last one combines them all."""
    blocks = estimates.blocks_by_expert(launch)
    groups: list[list[int]] = []
    for expert in [expert for expert, count in enumerate(blocks) if count] or [0]:
        joined = [*groups[-1], expert] if groups else []
        if joined and sum(blocks[e] for e in joined) * estimates.trip_bytes(launch, len(joined)) <= COMFORTABLE_BYTES:
            groups[-1] = joined
        else:
            groups.append([expert])

    kept = dict.fromkeys(("results", "result_scales"), catalog.OUTPUT)
    launch = launch._replace(kernel=replace(launch.kernel, tensors=launch.kernel.tensors | kept))
    return [_with_plan(launch, group) for group in groups]


def pieces(launch: Launch) -> list[Launch]:
    if launch.kernel.per_expert:
        if estimates.needed_bytes(launch) <= COMFORTABLE_BYTES:
            return [launch]
        return list(map(_own_experts, _by_tokens(launch, 1))) if launch.kernel.per_token else _by_experts(launch)
    if launch.kernel.per_token:
        widest = max(tensor.shape[-1] for tensor in launch.having().values())
        return _by_tokens(launch, max(MAX_ELEMENTS_AT_ONCE // widest // 256, 1) * 256)  # whole blocks
    return [launch]
