"""One of several processes: `python one_rank.py FOLDER RANK RANKS`. The first two also form a group of their own."""

import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from pypto_moe import MoELayer

folder, rank, ranks = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
dist.init_process_group("gloo", (folder / "store").as_uri(), timedelta(minutes=5), ranks, rank)
groups = {2: dist.new_group([0, 1]), ranks: dist.group.WORLD}
x, results = torch.load(folder / "x.pt"), {}
for size, parallel, quant in torch.load(folder / "cases.pt"):
    if rank < size:
        layer = MoELayer.from_checkpoint(folder, 1, quant, group=groups[size], parallel=parallel)
        results[size, parallel, quant] = layer(x), layer.w2.shape
torch.save(results, folder / f"rank-{rank}.pt")
dist.barrier()
dist.destroy_process_group()
