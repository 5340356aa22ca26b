"""The emulated device's global memory, for one launch."""

import ctypes
import mmap
from collections import defaultdict
from collections.abc import Collection

import torch

from pypto_moe.interfaces.runtime.cpu.emulator import core
from pypto_moe.interfaces.runtime.cpu.emulator.image import Image
from pypto_moe.interfaces.runtime.layout import nz_strips
from pypto_moe.kernels.catalog import OUTPUT, SCRATCH

POISON = 0xFF  # NaN as any float, -1 as any integer
ADDRESS_SPACE = 1 << 38  # reserved, not committed
GAP = 32 << 20  # between allocations, so that a stray access lands in none
ALIGNMENT = 512  # as from the device's allocator
MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)


def poison(tensor: core.Tensor) -> None:
    ctypes.memset(tensor.address, POISON, tensor.size)


class GlobalMemory:
    def __init__(self) -> None:
        self._mapping = mmap.mmap(-1, ADDRESS_SPACE, flags=mmap.MAP_PRIVATE | MAP_NORESERVE)
        self.start = self._top = ctypes.addressof(ctypes.c_char.from_buffer(self._mapping))
        self.end = self.start + ADDRESS_SPACE
        self._lent: list[core.Tensor] = []
        self._returned: dict[int, list[core.Tensor]] = defaultdict(list)  # by size

    def _reserve(self, size: int) -> int:
        address = self._top + GAP
        self._top = -(-(address + size) // ALIGNMENT) * ALIGNMENT
        if self._top + GAP > self.end:
            raise MemoryError("the launch has more tensors at once than the emulator has addresses for")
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
