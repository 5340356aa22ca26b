"""One rank of a server: vLLM's plugin loader, configuration and model loader, and vllm-ascend's worker."""

import contextlib
import logging
import os
from unittest import mock

import torch
import vllm.plugins
from vllm.config import set_current_vllm_config
from vllm.distributed import destroy_model_parallel, ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models import deepseek_v2, glm4_moe, qwen3_moe
from vllm.v1.worker.worker_base import WorkerBase
from vllm_ascend import ascend_config, ascend_forward_context, utils
from vllm_ascend.distributed.parallel_state import destroy_ascend_model_parallel, init_ascend_model_parallel
from vllm_ascend.worker.worker import NPUWorker

from harness import scratch
from pypto_moe.interfaces.runtime import dispatch
from pypto_moe.interfaces.runtime.cpu import host

MAX_TOKENS = 64


def join(rendezvous, rank=0, world_size=1):
    init_distributed_environment(world_size, rank, f"file://{rendezvous}", rank, "gloo")


class Runner:
    """In place of the NPU's model runner, which needs device graphs. It loads the model without its attention."""

    def __init__(self, config):
        self.config = config
        self._dummy_run, self.capture_model = mock.Mock(), mock.Mock(return_value=0)
        utils.set_weight_prefetch_method(ascend_config.get_ascend_config().weight_prefetch_config)
        ascend_forward_context.set_mc2_tokens_capacity(config, config.scheduler_config.max_num_seqs, 1)
        ascend_forward_context.set_mc2_mask(config, "cpu")

    def load_model(self):
        self.key_of_compiled_graphs = self.config.compute_hash()
        with (
            mock.patch.object(glm4_moe, "Glm4MoeAttention", torch.nn.Identity),
            mock.patch.object(deepseek_v2, "DeepseekV2MLAAttention", torch.nn.Identity),
            mock.patch.object(qwen3_moe, "Qwen3MoeAttention", torch.nn.Identity),
        ):
            self.model = get_model(vllm_config=self.config)

    def get_model(self):
        return self.model


class Server:
    def __init__(self, worker, log):
        self.worker, self.config, self.log = worker, worker.vllm_config, log
        self.block = worker.get_model().model.layers[-1].mlp
        self.launches = []

    def batch(self, num_tokens, **context):
        return ascend_forward_context.set_ascend_forward_context(None, self.config, num_tokens, **context)

    def _interpret(self, launch):
        self.launches.append(launch)
        host.interpret(launch)

    @torch.inference_mode()
    def __call__(self, x, num_tokens=None, block=None, **context):
        """The last MoE block's result. `kernels` then names the kernels of ours that ran."""
        self.launches = []
        with self.batch(num_tokens or len(x), **context), dispatch.intercept(self._interpret):
            return (self.block if block is None else block)(x.clone())

    @property
    def kernels(self):
        return [launch.kernel.name for launch in self.launches]


@contextlib.contextmanager
def plugin_log():
    records = []
    handler = logging.Handler()
    handler.emit = records.append
    with mock.patch.object(logging.getLogger("vllm.pypto_moe"), "handlers", [handler]):
        yield records


@contextlib.contextmanager
def switched(value):
    """vLLM's plugins, loaded as in a new process with this `PYPTO_MOE_VLLM`."""
    with (
        mock.patch.dict(os.environ, PYPTO_MOE_VLLM=value),
        mock.patch.object(vllm.plugins, "plugins_loaded", False),
        mock.patch.object(WorkerBase, "__init__", WorkerBase.__init__),
    ):
        vllm.plugins.load_general_plugins()
        yield


def _forget_last_server():
    destroy_ascend_model_parallel()
    destroy_model_parallel()
    ascend_config.clear_ascend_config()
    ascend_forward_context._mc2_tokens_capacity = None


def serve(checkpoint, switches, ascend=None, runner=Runner, **arguments):
    """Load the checkpoint as `PYPTO_MOE_VLLM=switches vllm serve` would. The last server stops working."""
    _forget_last_server()
    rank = torch.distributed.get_rank()
    arguments = {
        "dtype": "bfloat16",
        "max_model_len": MAX_TOKENS,
        "max_num_batched_tokens": MAX_TOKENS,
        "max_num_seqs": 4,
        "enforce_eager": True,
        "skip_tokenizer_init": True,
        "additional_config": {"ascend_log_path": scratch.name, "enable_cpu_binding": False, **(ascend or {})},
    } | arguments
    with plugin_log() as log, switched(switches):
        config = EngineArgs(model=checkpoint.path, **arguments).create_engine_config()
        with set_current_vllm_config(config):
            with mock.patch.object(utils, "adapt_patch"):  # these patches bind vLLM to HCCL and Triton
                worker = NPUWorker(config, rank, rank, "")
            ensure_model_parallel_initialized(config.parallel_config.tensor_parallel_size, 1)
            init_ascend_model_parallel(config.parallel_config)
            worker.model_runner, worker._warm_up_atb = runner(config), mock.Mock()
        worker.load_model()
    return Server(worker, log)
