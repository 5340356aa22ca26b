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
        from vllm_ascend.quantization import AscendModelSlimConfig  # noqa: F401  registers `--quantization ascend`

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def mem_get_info(cls, device=None):
        return torch.npu.mem_get_info()

    @classmethod
    def is_pin_memory_available(cls):
        return False


def _on_host(value):
    return "cpu" if isinstance(value, str) and value == "npu" else value


class HostTorch:
    """torch, for the modules that ask for the device "npu" by name, or for what only an NPU's ops take."""

    def __getattr__(self, name):
        member = getattr(torch, name)
        if name not in ("device", "rand", "tensor", "zeros"):
            return member
        return lambda *args, **kwargs: member(*map(_on_host, args), **{key: _on_host(kwargs[key]) for key in kwargs})

    def empty(self, *sizes, pin_memory=False, **options):
        return torch.empty(*sizes, **options)

    def histc(self, values, **options):
        return torch.histc(values.float(), **options).long()

    def mm(self, left, right, out_dtype):
        return torch.nn.functional.linear(left.to(out_dtype), right.T.to(out_dtype))


def register_for_cpu(*args, register=torch_utils.direct_register_custom_op, **options):
    register(*args, **options | {"dispatch_key": "CPU"})


def all_gather(parts, tensor, group=None):
    """HCCL gathers parts of unequal sizes, and gloo does not."""
    parts[torch.distributed.get_rank(group)].copy_(tensor)
    for rank, part in enumerate(parts):
        torch.distributed.broadcast(part, group=group, group_src=rank)


class Groups:
    """Servers share their process groups, since the threads of a destroyed gloo group run on. Each has its own keys."""

    made = {}  # noqa: RUF012
    server = 0

    @classmethod
    def new_group(cls, ranks, *, make=torch.distributed.new_group, **options):
        if tuple(ranks) not in cls.made:
            cls.made[tuple(ranks)] = make(ranks, backend="gloo")
        return cls.made[tuple(ranks)]

    @staticmethod
    def store(group, get=torch.distributed.ProcessGroup.get_group_store):
        return torch.distributed.PrefixStore(f"server-{Groups.server}", get(group))


torch.distributed.new_group, torch.distributed.destroy_process_group = Groups.new_group, lambda group: None
torch.distributed.ProcessGroup.get_group_store = Groups.store
torch.distributed.all_gather = all_gather
vllm.platforms._current_platform = HostPlatform()
torch_utils.direct_register_custom_op = register_for_cpu
torch.distributed.ProcessGroupGloo.get_hccl_comm_name = lambda backend, rank: "gloo"
