"""The emulated device's global memory, for one launch."""

import ctypes
import mmap
import resource
from collections import defaultdict
from collections.abc import Collection

import psutil
import torch

from pypto_moe.interfaces.cpu.emulator import core
from pypto_moe.interfaces.cpu.emulator.image import Image
from pypto_moe.interfaces.runtime.nz import nz_strips
from pypto_moe.kernels.catalog import OUTPUT, SCRATCH

POISON = 0xFF  # NaN as any float, -1 as any integer
MOST_ADDRESSES = 1 << 38  # reserved, not committed
GAPS = 1 << 13  # that fit the addresses. One follows each allocation, so that a stray access lands in none
ALIGNMENT = 512  # as from the device's allocator
MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)


def poison(tensor: core.Tensor) -> None:
    ctypes.memset(tensor.address, POISON, tensor.size)


def _addresses() -> mmap.mmap:
    """Under `ulimit -v`, half of what is left. The results need room too."""
    limit, size = resource.getrlimit(resource.RLIMIT_AS)[0], MOST_ADDRESSES
    if limit != resource.RLIM_INFINITY:
        size = min(size, (limit - psutil.Process().memory_info().vms) // 2)
    try:
        return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | MAP_NORESERVE)
    except OSError as error:
        raise MemoryError(
            f"the emulator cannot reserve {size >> 20:,} MiB of addresses. Set vm.overcommit_memory to 0, or set a "
            "limit with `ulimit -v`, which it keeps to."
        ) from error


class GlobalMemory:
    def __init__(self) -> None:
        self._mapping = _addresses()
        self._gap = len(self._mapping) // GAPS // ALIGNMENT * ALIGNMENT
        self.start = self._top = ctypes.addressof(ctypes.c_char.from_buffer(self._mapping))
        self.end = self.start + len(self._mapping)
        self._lent: list[core.Tensor] = []
        self._returned: dict[int, list[core.Tensor]] = defaultdict(list)  # by size

    def _reserve(self, size: int) -> int:
        address = self._top + self._gap
        self._top = -(-(address + size) // ALIGNMENT) * ALIGNMENT
        if self._top + self._gap > self.end:
            raise MemoryError(
                f"the launch needs more than the emulator's {len(self._mapping) >> 20:,} MiB of addresses. "
                "If `ulimit -v` is set, raise it."
            )
        return address

    def _view(self, address: int, size: int) -> torch.Tensor:
        return torch.frombuffer(self._mapping, dtype=torch.uint8, count=size, offset=address - self.start)

    def allocate(self, size: int) -> core.Tensor:
        """Poisoned bytes."""
        tensor = self._returned[size].pop() if self._returned[size] else core.Tensor(self._reserve(size), size, size)
        poison(tensor)
        return tensor

    def lend(self, size: int) -> core.Tensor:
        """Poisoned bytes that `take_back` may reuse."""
        self._lent.append(self.allocate(size))
        return self._lent[-1]

    def take_back(self, addresses_in_use: Collection[int]) -> None:
        for tensor in self._lent:
            if tensor.address not in addresses_in_use:
                self._returned[tensor.size].append(tensor)
        self._lent = [tensor for tensor in self._lent if tensor.address in addresses_in_use]

    def upload(self, image: Image, names: list[str]) -> list[core.Tensor]:
        """The launch's arguments, with weights in the NZ layout, and outputs and scratch poisoned."""
        starts = [
            self._reserve(max(a.offset + a.readable for a in image.arguments if a.region == number))
            for number in range(len(image.regions))
        ]
        tensors = []
        for like, argument, name in zip(image.launch.arguments(), image.arguments, names, strict=True):
            address = starts[argument.region] + argument.offset
            tensors.append(core.Tensor(address, like.nbytes, argument.readable, f"{name} {list(like.shape)}".encode()))
            if not image.regions[argument.region].is_meta:
                content = image.regions[argument.region][argument.offset :][: like.nbytes]
                if name in image.nz:
                    content = nz_strips(content.view(*like.shape[:-1], -1))
                self._view(address, like.nbytes).view(content.shape).copy_(content)
        for name in image.launch.having(OUTPUT, SCRATCH):
            poison(tensors[image.launch.place(name)])
        return tensors
