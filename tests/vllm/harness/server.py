"""One rank of a server: vLLM's plugin loader, configuration and model loader, and vllm-ascend's worker."""

import contextlib
import inspect
import logging
import os
from unittest import mock

import torch
import vllm.plugins
from vllm import envs
from vllm.config import CUDAGraphMode, set_current_vllm_config
from vllm.distributed import (
    destroy_model_parallel,
    ensure_model_parallel_initialized,
    get_tp_group,
    init_distributed_environment,
)
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.mem_utils import MemorySnapshot
from vllm.v1.worker.worker_base import WorkerBase
from vllm_ascend import ascend_config, ascend_forward_context, utils
from vllm_ascend.distributed.parallel_state import destroy_ascend_model_parallel, init_ascend_model_parallel
from vllm_ascend.worker.worker import NPUWorker

from harness import device, launcher, npu, release, scratch
from harness.host import Groups
from harness.models import without_attention
from pypto_moe.interfaces.cpu import host
from pypto_moe.interfaces.runtime import dispatch
from pypto_moe.interfaces.runtime.npu import chip as target
from pypto_moe.interfaces.runtime.npu import schedules
from pypto_moe.kernels.catalog import OUTPUT, SCRATCH
from pypto_moe.kernels.chips import ASCEND_910

MAX_TOKENS = 64
WORKSPACE = 10**8
_results = {}


def join(rendezvous, rank=0, world_size=1):
    init_distributed_environment(world_size, rank, f"file://{rendezvous}", rank, "gloo")


def _interpret_once(launch):
    """A start-up repeats its launches many times. The routed kernels pass values in scratch, and so always run."""
    outputs = launch.having(OUTPUT)
    if launch.having(SCRATCH):
        return host.interpret(launch, target())
    inputs = [tensor for name, tensor in launch.having().items() if name not in outputs and name != "dummy_value"]
    contents = [(t.shape, t.dtype, hash(t.detach().contiguous().view(torch.uint8).numpy().tobytes())) for t in inputs]
    key = target(), launch.kernel, str(launch.keywords), *contents, *(tensor.shape for tensor in outputs.values())
    if key not in _results:
        host.interpret(launch, target())
        _results[key] = {name: tensor.clone() for name, tensor in outputs.items()}
    for name, tensor in outputs.items():
        tensor.copy_(_results[key][name])


class Runner:
    """In place of the NPU's model runner, which needs device graphs. It loads the model without its attention."""

    def __init__(self, config):
        self.config = config
        self._dummy_run, self.capture_model = mock.Mock(), mock.Mock(return_value=0)
        self.profile_run, self.model_memory_usage = mock.Mock(), device.Memory.WEIGHTS
        release.prepare_runner()
        ascend_forward_context.set_mc2_tokens_capacity(config, config.scheduler_config.max_num_seqs, 1)
        ascend_forward_context.set_mc2_mask(config, "cpu")

    def load_model(self):
        self.key_of_compiled_graphs = str(envs.compile_factors())
        with without_attention(self.config):
            self.model = release.load_model(self.config)

    def reload_weights(self, weights_iterator, is_checkpoint_format):
        """Weights in the kernels' format are written straight into the parameters, and not processed."""
        assert not is_checkpoint_format
        for name, weight in weights_iterator:
            self.model.get_parameter(name).data.copy_(weight)

    def execute_model(self, scheduler_output, intermediate_tensors=None):
        """Every executor's step comes here. A test then runs a block or replays a graph itself."""

    def get_kv_cache_layer_configs(self):
        return {}

    get_kv_cache_spec = get_kv_cache_layer_configs  # as 0.30 names it

    def get_model(self):
        return self.model


def runner_with(change):
    """A runner that calls `change` on the last MoE block, before the plugin sees it."""

    class Changed(Runner):
        def load_model(self):
            super().load_model()
            with set_current_vllm_config(self.config):
                change(self.model.model.layers[-1].mlp)

    return Changed


class Server:
    def __init__(self, worker, checkpoint, log):
        self.worker, self.config, self.checkpoint, self.log = worker, worker.vllm_config, checkpoint, log
        self.deployment = getattr(worker, "pypto_moe", None)
        layer = worker.get_model().model.layers[-1]
        self.block = layer.block_sparse_moe if hasattr(layer, "block_sparse_moe") else layer.mlp
        self.launches, self.stock_calls = [], []

    def batch(self, tokens, tokens_across_dp=None, real_tokens=None, **context):
        across = torch.tensor(tokens_across_dp or [tokens] * self.config.parallel_config.data_parallel_size)
        return release.batch(self.config, tokens, across.int(), real_tokens or tokens, _input_ids(tokens), **context)

    def interpret(self, launch):
        self.launches.append(launch)
        self.on_device = launcher.send(launch)
        device.memory.launch(WORKSPACE)
        for output in launch.having(OUTPUT).values() if device.Clock.capturing else ():
            output.zero_()  # the stock ops after it run at once here, and need valid ids
        device.queue(lambda: _interpret_once(launch))

    def start(self, handler=None, chip=ASCEND_910, profiles=False):
        """What the engine asks of a worker after the load. If it `profiles`, returns the bytes for the KV cache."""
        with dispatch.intercept(handler or self.interpret, chip):
            available = self.worker.determine_available_memory() if profiles else None
            self.worker.compile_or_warm_up_model()
        return available

    @torch.inference_mode()
    def __call__(self, x, block=None, **context):
        """The last MoE block's result. `kernels` then names our kernels that ran, and `stock_calls` the stock ops."""
        block, tokens, group = self.block if block is None else block, len(x), get_tp_group()
        if is_share := release.blocks_take_a_share():
            most = max(context.get("tokens_across_dp") or [tokens])  # FlashComm pads every rank's batch to the largest
            x = torch.nn.functional.pad(x, (0, 0, 0, most + -most % group.world_size - tokens))
            x = x.chunk(group.world_size)[group.rank_in_group]
        takes_ids = "input_ids" in inspect.signature(self.block.forward).parameters
        self.launches, npu.calls[:] = [], []
        is_graph = context.get("aclgraph_runtime_mode", CUDAGraphMode.NONE) != CUDAGraphMode.NONE
        with (
            self.batch(tokens, **context),
            dispatch.intercept(self.interpret, target()),
            schedules.as_captured(is_graph),
        ):
            result = block(x.clone(), _input_ids(len(x))) if takes_ids else block(x.clone())
        self.stock_calls = list(npu.calls)
        return group.all_gather(result, 0)[:tokens] if is_share else result

    @property
    def kernels(self):
        return [launch.kernel.name for launch in self.launches]

    def summary(self):
        """What this rank logs before it captures its graphs."""
        if self.deployment:
            self.deployment.log_summary()
        return self.logged()

    @property
    def said(self):
        """The records that are more than progress."""
        return [record for record in self.log if not record.msg.startswith(("pypto-moe is %s", "pypto-moe compiled"))]

    def logged(self):
        """Without progress, and without the cost, which varies."""
        return "\n".join(record.getMessage().partition("\n  This took")[0] for record in self.said)


def graphs(mode="FULL_DECODE_ONLY", sizes=(2, 4)):
    """Arguments of `serve` for a server that captures graphs."""
    compilation = {"cudagraph_mode": mode, "cudagraph_capture_sizes": list(sizes)}
    return {"enforce_eager": False, "compilation_config": compilation}


def batches_of(tokens):
    """Arguments of `serve` for a short start-up."""
    return {"max_model_len": tokens, "max_num_batched_tokens": tokens}


def _input_ids(tokens):
    return torch.arange(tokens, dtype=torch.int32)


def _log_to(records):
    """The plugin's records, until the next server starts. vLLM would drop a handler when it sets its logging up."""
    logging.getLogger("vllm.pypto_moe").filters = [lambda record: records.append(record) or True]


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


def _forget_last_server(chip):
    destroy_ascend_model_parallel()
    destroy_model_parallel()
    ascend_config.clear_ascend_config()
    ascend_forward_context._mc2_tokens_capacity = ascend_forward_context._reserved_mc2_mask = None
    envs.environment_variables.pop("PYPTO_MOE_VLLM", None)
    vars(envs).pop("VLLM_ENABLE_STARTUP_PLAN", None)
    torch.npu.get_soc_version = lambda: {"A2": 220, "A3": 250, "A5": 260}[chip]
    launcher.forget_chip()
    device.memory.__init__()
    Groups.server += 1
    release.reset(chip)


def serve(checkpoint, switches, ascend=None, runner=Runner, chip="A2", balances=False, **arguments):
    """Load the checkpoint as `PYPTO_MOE_VLLM=switches vllm serve` would. The last server stops working."""
    _forget_last_server(chip)
    rank, log = torch.distributed.get_rank(), []
    _log_to(log)
    arguments = {
        "dtype": "bfloat16",
        "max_model_len": MAX_TOKENS,
        "max_num_batched_tokens": MAX_TOKENS,
        "max_num_seqs": 4,
        "enforce_eager": True,
        "skip_tokenizer_init": True,
        "distributed_executor_backend": "mp",
        "additional_config": {"ascend_log_path": scratch.name, "enable_cpu_binding": False, **(ascend or {})},
    } | arguments
    if balances:
        release.balance(arguments)
    if "data_parallel_size" in arguments:
        arguments["data_parallel_rank"] = rank // arguments.get("tensor_parallel_size", 1)
    with switched(switches):
        config = EngineArgs(model=checkpoint.path, **arguments).create_engine_config()
        with set_current_vllm_config(config):
            with mock.patch.object(utils, "adapt_patch"):  # these patches bind vLLM to HCCL and Triton
                worker = NPUWorker(config, rank, rank, "")
            parallel = config.parallel_config
            ensure_model_parallel_initialized(parallel.tensor_parallel_size, 1, parallel.prefill_context_parallel_size)
            init_ascend_model_parallel(parallel)
            worker.model_runner, worker._warm_up_atb = runner(config), mock.Mock()
        worker.device, worker.requested_memory = torch.device("cpu"), 0.9 * device.TOTAL
        worker.init_snapshot = MemorySnapshot(
            free_memory=device.TOTAL, total_memory=device.TOTAL, device=worker.device, auto_measure=False
        )
        try:
            worker.load_model()
        finally:  # a failed load ends a real worker, so 0.23 leaves the model's type as torch's default
            torch.set_default_dtype(torch.float32)
    return Server(worker, checkpoint, log)
