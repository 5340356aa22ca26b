import importlib.metadata
import shutil

import pytest

from pypto_moe.kernels import releases
from pypto_moe.kernels.releases import Release

pytestmark = [pytest.mark.any_pypto, pytest.mark.quick]


def test_the_installed_pypto_is_recognised():
    assert (releases.installed() is Release.WHEEL) == (importlib.metadata.version("pypto") == "0.2.0")


def test_a_later_pypto_is_untried(tmp_path):
    package = shutil.copytree(releases.folder(), tmp_path / "pypto", ignore=shutil.ignore_patterns("lib", "*.so"))
    assert releases.identify(package) is releases.installed()
    (package / "_loader.py").touch()
    with (package / "config.py").open("a") as file:
        file.write("A_NEW_OPTION = 1\n")
    assert releases.identify(package) is Release.UNTRIED
    shutil.rmtree(package / "frontend")
    assert releases.identify(package) is Release.UNTRIED
