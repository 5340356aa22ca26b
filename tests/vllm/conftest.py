import pytest

from harness import scratch, server


@pytest.fixture(scope="session", autouse=True)
def one_rank():
    server.join(f"{scratch.name}/rendezvous")
