"""Serves examples/vllm_glm, which .ci/vllm installs, through its own entry point."""

import contextlib
import os
from importlib import metadata
from unittest import mock

from vllm.model_executor.model_loader import utils
from vllm.model_executor.models import ModelRegistry, registry

from harness import server


@contextlib.contextmanager
def installed():
    """vLLM loads the example's entry point too, and forgets its model afterwards."""
    assert metadata.entry_points(group="vllm.general_plugins", name="pypto_glm"), "pip install ./examples/vllm_glm"
    with (
        mock.patch.dict(os.environ, VLLM_PLUGINS="pypto_moe,pypto_glm"),
        mock.patch.dict(ModelRegistry.models),
        mock.patch.dict(utils._MODEL_ARCH_BY_HASH, clear=True),
        mock.patch.object(registry, "_run_in_subprocess", lambda inspect: inspect()),  # there it would lack the harness
    ):
        yield


def serve(checkpoint, switches="", **arguments):
    with installed():
        return server.serve(checkpoint, switches, **arguments)
