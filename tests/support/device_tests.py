"""Runs each device test in a process of its own, and one at a time on an NPU.

PyPTO never frees a compiled variant, and two processes on one NPU can fail. So pytest itself never opens the device.
"""

import functools
import os
import subprocess
import sys

import pytest
from filelock import FileLock

from pypto_moe.interfaces.runtime import npu
from pypto_moe.interfaces.runtime.files import cache_dir
from pypto_moe.tools.workloads import device


def pytest_addoption(parser):
    parser.addoption("--device", type=int, help="index of the NPU (default: TILE_FWK_DEVICE_ID, or 0)")
    parser.addoption("--in-process", action="store_true", help="run device tests in this process, as for a debugger")


def _run_alone(item):
    index = device.chosen_index(item.config.getoption("--device"))
    command = [sys.executable, "-m", "pytest", item.nodeid, "-m", "soc", "-q", "--in-process", f"--device={index}"]
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    with FileLock(cache_dir() / f"npu-{index}.lock"):
        done = subprocess.run(command, cwd=item.config.rootpath, env=variables, capture_output=True, text=True)
    if done.returncode:
        pytest.fail(done.stdout + done.stderr, pytrace=False)
    if " passed" not in done.stdout.splitlines()[-1]:
        pytest.skip(done.stdout.splitlines()[-1])


def _is_asked_for(config):
    return npu.is_expected() or config.getoption("--device") is not None


def pytest_collection_modifyitems(config, items):
    if _is_asked_for(config) and not config.getoption("--in-process"):
        for item in (item for item in items if item.get_closest_marker("soc")):
            item.setup, item.runtest = (
                lambda: None,
                functools.partial(_run_alone, item),
            )  # its fixtures would open the NPU


def pytest_runtest_setup(item):
    if not (marker := item.get_closest_marker("soc")):
        return
    if not _is_asked_for(item.config):
        pytest.skip(f"needs an Ascend {' or '.join(marker.args)}; this machine has no NPU")
    if item.config.getoption("--in-process"):
        device.find(item.config.getoption("--device"))
        if npu.chip().name not in marker.args:
            pytest.skip(f"needs an Ascend {' or '.join(marker.args)}; this machine has a {npu.chip()}")


@pytest.fixture
def chip_device(request):
    return device.find(request.config.getoption("--device"))
