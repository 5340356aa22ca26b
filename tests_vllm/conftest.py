import harness  # isort: skip  it must come before vllm
import pytest

from harness import server


@pytest.fixture(scope="session", autouse=True)
def one_rank():
    server.join(f"{harness.scratch.name}/rendezvous")
