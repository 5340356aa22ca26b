import pytest
from deployments import DP, TP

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


@pytest.fixture(scope="session")
def four_ranks():
    four = Ranks(4)
    yield four
    four.stop()


@pytest.fixture
def ranks_for(request):
    def ranks(arguments):
        return request.getfixturevalue("four_ranks" if arguments.items() >= (DP | TP).items() else "ranks")

    return ranks
