"""What the harness needs to know of vllm-ascend 0.35.0rc1."""

import contextlib
import importlib

import torch
import vllm_ascend.ops  # its modules import each other, and only this order works
from vllm.config import CUDAGraphMode, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model
from vllm_ascend import _build_info, ascend_forward_context
from vllm_ascend.device import device_config, hardware_profile
from vllm_ascend.distributed.eplb.eplb_state import AscendEplbState
from vllm_ascend.ops.fused_moe import gate_linear, moe_comm_method, moe_utils, shared_experts, token_dispatcher
from vllm_ascend.quantization.methods.w4a8 import w4a8
from vllm_ascend.quantization.methods.w8a8 import w8a8_dynamic

from harness import leaf_ops, npu
from harness.host import HostTorch
from harness.placement import placed

npu.module("vllm.device_allocator.cumem", CuMemAllocator=object)  # it loads CUDA's driver
for package in ("attention", "ops"):  # it needs fla_npu
    npu.module(f"vllm_ascend.{package}.gdn", AscendGatedDeltaNetAttention=type("Unused", (), {}))
npu.module("vllm_ascend.patch.worker.patch_async_output", AscendAsyncOutput=None)
npu.module("vllm_ascend.patch.worker.patch_qwen3_5", enable_dense_sp=lambda config: False)  # it needs torchvision
for name in (
    "vllm.model_executor.models.qwen3_5",
    "vllm.model_executor.models.qwen3_vl",
    "vllm.model_executor.models.glm4_1v",
    "vllm_ascend.ops.kimi_kda",
    "vllm_ascend.models.glm5next.kda",
    "vllm_ascend.models.glm5next.multimodal",
    "vllm_ascend.models.minimax_m3.minimax_m3_vl",
):
    npu.unused(name)  # they need torchvision or fla_npu

# Of the platform's patches, only those that shape an MoE layer. The others bind vLLM to HCCL, Triton and its front end.
npu.module("vllm_ascend.patch.platform", __path__=[f"{vllm_ascend.__path__[0]}/patch/platform"])
npu.module("vllm_ascend.patch.worker", __path__=[f"{vllm_ascend.__path__[0]}/patch/worker"])
for patch in ("eplb", "fused_moe", "parallel_config"):
    importlib.import_module(f"vllm_ascend.patch.platform.patch_{patch}")
for module in (gate_linear, moe_comm_method, shared_experts, token_dispatcher, w4a8, w8a8_dynamic):
    module.torch = HostTorch()
shared_experts.pad_rows = lambda x, rows: torch.nn.functional.pad(x, (0, 0, 0, rows))  # a Triton kernel
moe_utils.enable_custom_op = lambda: True  # those of `leaf_ops`

npu.module("vllm_ascend.ops.triton.qwen4_exp.moe_gate_add", shared_expert_gate_add=leaf_ops.shared_expert_gate_add)
npu.module("vllm_ascend.model_executor.warmup.kernel_warmup", kernel_warmup=lambda worker: None)  # of Triton kernels

DEEPSEEK_V4 = "vllm_ascend.models.deepseek_v4.model"


def reset(chip):
    """Forget what the last server left in the modules."""
    _build_info.__device_type__ = chip
    device_config.get_device_config.cache_clear()
    hardware_profile._CURRENT_HARDWARE_PROFILE = hardware_profile.get_hardware_profile(
        device_config.get_ascend_device_type()
    )


def balance(arguments):
    arguments["enable_eplb"] = True


def prepare_runner():
    pass


def load_model(config):
    """The model runner also starts the balancing, which takes its first placement from where the loader does."""
    if not config.parallel_config.enable_eplb:
        return get_model(vllm_config=config)
    with placed():
        model = get_model(vllm_config=config)
        model.balancing = AscendEplbState(config.parallel_config, torch.device("cpu"))
        model.balancing.add_model(model, config.model_config)
    return model


def context_parallel_batch(x, most):
    """A rank's rows, and what its batch is told of the other ranks'. Here the runner pads them to the same count."""
    return torch.nn.functional.pad(x, (0, 0, 0, most - len(x))), {}


@contextlib.contextmanager
def batch(config, tokens, tokens_across_dp, real_tokens, input_ids, aclgraph_runtime_mode=CUDAGraphMode.NONE):
    with (
        set_current_vllm_config(config),
        set_forward_context(None, config, tokens, tokens_across_dp, cudagraph_runtime_mode=aclgraph_runtime_mode),
    ):
        ascend_forward_context.get_mc2_mask()[real_tokens:] = False
        yield


def blocks_take_a_share():
    """With sequence parallelism, the blocks here split a batch themselves."""
    return False


def expert_load(block):
    return block.experts.router.eplb_state.expert_load_view
