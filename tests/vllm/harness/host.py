"""vllm-ascend's own platform, with the CPU as its device."""

import torch
import vllm.platforms
from vllm.utils import torch_utils
from vllm_ascend.platform import NPUPlatform


class HostPlatform(NPUPlatform):
    device_name = device_type = "cpu"
    dispatch_key = "CPU"

    @classmethod
    def pre_register_and_update(cls, parser=None):
        import vllm_ascend.quantization.modelslim_config  # noqa: F401  registers `--quantization ascend`

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def is_pin_memory_available(cls):
        return False


class HostTorch:
    """torch, for the two modules that ask for the device "npu" by name."""

    def __getattr__(self, name):
        return getattr(torch, name)

    def device(self, name):
        return torch.device("cpu")

    def histc(self, values, **options):  # the CPU's takes no integers
        return torch.histc(values.float(), **options).long()


def register_for_cpu(*args, register=torch_utils.direct_register_custom_op, **options):
    register(*args, **options | {"dispatch_key": "CPU"})


vllm.platforms._current_platform = HostPlatform()
torch_utils.direct_register_custom_op = register_for_cpu

import vllm_ascend.ops  # noqa: E402, F401  its modules import each other, and only this order works
from vllm_ascend.ops.fused_moe import token_dispatcher  # noqa: E402
from vllm_ascend.quantization.methods import w8a8_dynamic  # noqa: E402

token_dispatcher.torch = w8a8_dynamic.torch = HostTorch()
torch.distributed.ProcessGroupGloo.get_hccl_comm_name = lambda backend, rank: "gloo"
