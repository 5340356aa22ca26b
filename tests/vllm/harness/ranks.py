"""Long-lived processes over gloo on loopback, so that many tests share one start-up."""

import multiprocessing
import os
import sys
import tempfile
import traceback
from multiprocessing.connection import wait

import cloudpickle
import pytest
import torch

from harness import scratch, server

PATIENCE = 900  # seconds, after which the ranks count as hung


def _work(connection, rendezvous, rank, world_size):
    torch.set_num_threads(1)
    server.join(rendezvous, rank, world_size)
    while True:
        try:
            function, args = cloudpickle.loads(connection.recv_bytes())
            reply = function(*args), None
        except EOFError:
            return
        except BaseException:
            reply = None, traceback.format_exc(limit=-8)
        connection.send_bytes(cloudpickle.dumps(reply))


class Ranks:
    def __init__(self, world_size):
        self.world_size, self.processes = world_size, {}

    def _start(self):
        context, rendezvous = (
            multiprocessing.get_context("forkserver"),
            f"{tempfile.mkdtemp(dir=scratch.name)}/rendezvous",
        )
        os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
        context.set_forkserver_preload(["harness.comparison"])  # one import serves every rank
        for rank in range(self.world_size):
            ours, theirs = context.Pipe()
            self.processes[ours] = context.Process(target=_work, args=(theirs, rendezvous, rank, self.world_size))
            self.processes[ours].start()
            theirs.close()

    def _gather(self):
        results = {}
        while waiting := [connection for connection in self.processes if connection not in results]:
            for connection in wait(waiting, PATIENCE) or pytest.fail("The ranks hang."):
                results[connection], error = cloudpickle.loads(connection.recv_bytes())
                if error:
                    pytest.fail(f"Rank {list(self.processes).index(connection)}:\n{error}", pytrace=False)
        return [results[connection] for connection in self.processes]

    def __call__(self, function, *args):
        """Each rank's result of `function(*args)`."""
        if not self.processes:
            self._start()
        try:
            for connection in self.processes:
                connection.send_bytes(cloudpickle.dumps((function, args)))
            return self._gather()
        except BaseException:
            self.stop()  # the others may be waiting for the one that failed
            raise

    def stop(self):
        for connection, process in self.processes.items():
            connection.close()
            process.join(5)
            process.kill()
        self.processes = {}
