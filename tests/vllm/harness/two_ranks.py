"""One of two processes: `python -m harness.two_ranks FOLDER RANK` runs each case, stock and with the plugin."""

import os
import sys
from pathlib import Path
from unittest import mock

import torch
from vllm_ascend import utils

from harness.checkpoints import checkpoint, clear_tokens
from harness.server import join, serve

folder, rank = Path(sys.argv[1]), int(sys.argv[2])
join(folder / "rendezvous", rank, 2)
results = {}
for name, (family, switches, chip, tokens, arguments, _) in torch.load(folder / "cases.pt").items():
    model = checkpoint(family)
    x, context = clear_tokens(model.block, tokens), {}
    if "data_parallel_size" in arguments:
        x, context = x.chunk(2)[rank], {"num_tokens_across_dp": torch.tensor([len(part) for part in x.chunk(2)])}
        arguments = arguments | {"data_parallel_rank": rank}
    torch.npu.get_soc_version = mock.Mock(return_value={"A2": 220, "A3": 250}[chip])
    with mock.patch.object(utils, "_ascend_device_type", utils.AscendDeviceType[chip]):
        stock = serve(model, "", distributed_executor_backend="mp", **arguments)(x, **context)
        server = serve(model, switches, distributed_executor_backend="mp", **arguments)
        results[name] = x, server(x, **context), stock, server.kernels

os.environ["DYNAMIC_EPLB"] = "true"
torch.npu.get_soc_version = mock.Mock(return_value=220)
parallel = {"tensor_parallel_size": 2, "enable_expert_parallel": True, "distributed_executor_backend": "mp"}
balancing = serve(checkpoint("glm4_moe"), "1", {"eplb_config": {"dynamic_eplb": True}}, **parallel)
results["balancing"] = [record.getMessage() for record in balancing.log], "forward" in vars(balancing.block)
torch.save(results, folder / f"rank-{rank}.pt")
torch.distributed.barrier()
