import shutil
from pathlib import Path

import pytest

import pypto_moe
from pypto_moe.interfaces.runtime import environment


@pytest.mark.any_pypto
@pytest.mark.parametrize("file", ["kernels/blocks/router.py", "interfaces/ops/gate.py"])
def test_the_digest_of_the_sources_sees_an_edit(tmp_path, monkeypatch, file):
    package = shutil.copytree(Path(pypto_moe.__file__).parent, tmp_path / "pypto_moe")
    before = environment.sources()
    monkeypatch.setattr(pypto_moe, "__file__", str(package / "__init__.py"))
    assert environment.sources.__wrapped__() == before
    with (package / file).open("a") as source:
        source.write("LIMIT = 1\n")
    assert environment.sources.__wrapped__() != before
