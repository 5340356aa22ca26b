"""One rank's share of a layer's experts, in the layout that the kernels take."""

from typing import NamedTuple

import torch
from torch import Tensor

from pypto_moe.interfaces.layer.source import PROJECTIONS, Projection, Source
from pypto_moe.interfaces.weights import quantize_per_channel, to_nz


class Shard(NamedTuple):
    """Tensor parallelism cuts every expert. Expert parallelism deals them out, and keeps the shared one whole."""

    rank: int = 0
    ranks: int = 1
    parallel: str = "tensor"

    def _share(self, total: int, parallel: str, what: str) -> range:
        if self.parallel != parallel:
            return range(total)
        if total < self.ranks:
            raise ValueError(f"the group's {self.ranks} ranks must not exceed the {what}, which is {total}")
        each, left_over = divmod(total, self.ranks)  # the first ranks take one more
        return range(*(each * rank + min(rank, left_over) for rank in (self.rank, self.rank + 1)))

    def experts(self, total: int) -> range:
        return self._share(total, "expert", "number of experts")

    def columns(self, width: int) -> slice:
        share = self._share(width, "tensor", "intermediate size")
        return slice(share.start, share.stop)


def _convert(projection: Projection, dtype: torch.dtype) -> Projection:
    if dtype == torch.int8:
        return Projection(*quantize_per_channel(projection.weight)) if projection.scale is None else projection
    weight = projection.as_float().to(dtype)
    if not weight.isfinite().all():
        raise ValueError(f"dtype must hold the weights, but they overflow {dtype}")
    return Projection(weight)


def pack(
    source: Source, experts: range | list[None], shard: Shard, dtype: torch.dtype, device: torch.device
) -> dict[str, Tensor | None]:
    """`w13`, `w2` and their scales as stacks of `experts`, or unstacked for the shared one.

    One matrix at a time is held in any other form.
    """
    hidden, part = source.config.hidden, shard.columns(source.width(experts[0]))
    count, width = len(experts), part.stop - part.start
    w13 = torch.empty(count, hidden, 2 * width, dtype=dtype, device=device)
    w2 = torch.empty(count, width, hidden, dtype=dtype, device=device)
    w13_scale, w2_scale = (torch.empty(count, w.shape[2], dtype=torch.float32, device=device) for w in (w13, w2))
    targets = list(zip(PROJECTIONS, (*w13.chunk(2, -1), w2), (*w13_scale.chunk(2, -1), w2_scale), strict=True))
    for index, expert in enumerate(experts):
        for name, weights, scales in targets:
            weight, scale = _convert(source.projection(expert, name, part), dtype)
            weights[index] = weight
            if scale is not None:
                scales[index] = scale
    scaled = dtype == torch.int8
    if experts == [None]:
        w13, w2, w13_scale, w2_scale = w13[0], w2[0], w13_scale[0], w2_scale[0]
    return {
        "w13": to_nz(w13),
        "w13_scale": w13_scale if scaled else None,
        "w2": to_nz(w2),
        "w2_scale": w2_scale if scaled else None,
    }
