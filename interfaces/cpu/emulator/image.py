"""A launch's tensors on their way to the emulated device, and its outputs on their way back."""

from typing import NamedTuple

import torch

from pypto_moe.interfaces.runtime.launch import Launch
from pypto_moe.kernels.catalog import OUTPUT, SCRATCH

MAX_SLACK = 1 << 30  # of a storage behind its tensor, more than any load overruns


class Argument(NamedTuple):
    region: int  # tensors that overlap on the host share one, so that they overlap on the device too
    offset: int
    readable: int  # its bytes, and those of its storage that follow it


class Image(NamedTuple):
    launch: Launch  # with meta tensors
    regions: list[torch.Tensor]  # bytes; meta where all are poisoned anyway
    arguments: list[Argument]
    nz: tuple[str, ...]


class Result(NamedTuple):
    content: bytes
    columns: slice  # from the first that was written in any row to the last


def _start(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()


def _overlapping(tensors: list[torch.Tensor]) -> list[list[int]]:
    groups: list[list[int]] = []
    storage, end = 0, 0
    order = sorted((t.untyped_storage().data_ptr(), t.data_ptr(), index) for index, t in enumerate(tensors))
    for own_storage, start, index in order:
        if not groups or own_storage != storage or start >= end:
            groups.append([])
            storage, end = own_storage, start
        groups[-1].append(index)
        end = max(end, start + tensors[index].nbytes)
    return groups


def pack(launch: Launch, nz: tuple[str, ...]) -> Image:
    tensors, written = launch.arguments(), set(map(launch.place, launch.having(OUTPUT, SCRATCH)))
    if not all(tensor.is_cpu and tensor.is_contiguous() for tensor in tensors):
        raise ValueError(f"{launch.kernel} must get contiguous CPU tensors to be emulated")
    regions: list[torch.Tensor] = []
    arguments = {}
    for group in _overlapping(tensors):
        storage, first = tensors[group[0]].untyped_storage(), _start(tensors[group[0]])
        size = 0
        for index in group:
            start, own = _start(tensors[index]), tensors[index].nbytes
            arguments[index] = Argument(len(regions), start - first, min(storage.nbytes() - start, own + MAX_SLACK))
            size = max(size, start - first + own)
        if written.issuperset(group):
            regions.append(torch.empty(size, dtype=torch.uint8, device="meta"))
        else:  # a slice of the storage is sent without the rest, and without a copy
            regions.append(torch.empty(0, dtype=torch.uint8).set_(storage[first : first + size]))
    described = launch.with_tensors(**{name: torch.empty_like(t, device="meta") for name, t in launch.having().items()})
    return Image(described, regions, [arguments[index] for index in range(len(tensors))], nz)


def unpack(launch: Launch, results: list[Result]) -> None:
    """A matrix may hold its output as a window, so the columns on either side of what was written stay.

    Any other element that the kernel left unwritten gets poison.
    """
    for output, result in zip(launch.having(OUTPUT).values(), results, strict=True):
        target = output.detach()
        values = torch.frombuffer(bytearray(result.content), dtype=target.dtype).view(target.shape)
        target[..., result.columns] = values[..., result.columns]
