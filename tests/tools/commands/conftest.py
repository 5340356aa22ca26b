import json
import sys
from types import SimpleNamespace

import pytest

from pypto_moe.tools import cli, device


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `pypto-moe` in this process, as on a machine without an NPU."""
    monkeypatch.setattr(device.npu, "available", lambda: False)

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["pypto-moe", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=stop.value.code, out=out, err=err)

    return run


@pytest.fixture
def small(tmp_path):
    """Options that name a small model."""
    sizes = {"hidden_size": 256, "n_routed_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
    (tmp_path / "config.json").write_text(json.dumps(sizes))
    return "--model", tmp_path / "config.json"
