import pytest

from harness import scratch, server
from harness.ranks import Ranks


@pytest.fixture(scope="session", autouse=True)
def one_rank():
    server.join(f"{scratch.name}/rendezvous")


@pytest.fixture(scope="session")
def ranks():
    pair = Ranks(2)
    yield pair
    pair.stop()


@pytest.fixture(scope="module")
def four_ranks():
    four = Ranks(4)
    yield four
    four.stop()
