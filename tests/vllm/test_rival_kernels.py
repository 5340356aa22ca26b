"""What `run` and `bench` assume of vLLM-Ascend when they time its kernels."""

import importlib.metadata
from pathlib import Path

import pytest

from support.vllm_kernels import SCHEMAS

RELEASE = importlib.metadata.distribution("vllm-ascend")
PACKAGE = Path(RELEASE.locate_file("vllm_ascend"))


def test_it_has_the_functions_that_load_them():
    source = (PACKAGE / "utils.py").read_text()
    assert "\ndef enable_custom_op()" in source and "\ndef bootstrap_custom_op_env(*" in source


def test_the_stand_in_has_the_real_schemas():
    """A later release may add arguments at the end."""
    if not (library := next(PACKAGE.glob("vllm_ascend_C*.so"), None)):
        pytest.skip("this release was installed from its source, without its compiled kernels")
    binary = library.read_bytes().replace(b" ", b"")
    unknown = [text.split("(")[0] for text in SCHEMAS if text.split(")")[0].replace(" ", "").encode() not in binary]
    assert unknown == ["dequant_situ_quant"] * RELEASE.version.startswith("0.23")
