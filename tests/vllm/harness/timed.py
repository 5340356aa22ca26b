"""A server whose timings are injected into the device's clock."""

import os
import shutil
from pathlib import Path
from unittest import mock

from harness import device, scratch
from harness.checkpoints import checkpoint
from harness.server import batches_of, graphs, serve
from pypto_moe.interfaces.runtime import files
from pypto_moe.interfaces.serving import stored_timings
from pypto_moe.interfaces.vllm_plugin.takeover import Takeover

ARGUMENTS = (
    batches_of(16) | graphs(sizes=(2, 4, 8)) | {"max_num_seqs": 8}
)  # eagerly, it times 1, 3, 7, 15 and 16 tokens


def cache_path():
    """Each rank's own, as on several nodes."""
    return Path(scratch.name, f"cache-{os.getpid()}")


def stored():
    return sorted(cache_path().glob("vllm-timings/*"))


def start(cost, switches="auto,-widen", fresh=True, changes=(), prepare=lambda server: None, **arguments):
    """A server where a layer takes 100 us if stock, and otherwise `cost(way, tokens, replayed)`."""
    call = Takeover.call

    def timed(takeover, x, way):
        device.Clock.spend(100 if way == "stock" else cost(way, len(x), bool(device.Clock.capturing)))
        return call(takeover, x, way)

    if fresh:
        shutil.rmtree(cache_path(), ignore_errors=True)
    server = serve(checkpoint("glm4_moe", **dict(changes)), switches, **ARGUMENTS | arguments)
    cache = mock.Mock(wraps=files, cache_path=cache_path)
    with mock.patch.object(Takeover, "call", timed), mock.patch.object(stored_timings, "files", cache):
        prepare(server)
        server.start()
    return server
