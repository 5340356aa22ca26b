"""Takes the place of PyPTO's native launcher, which needs a chip, and keeps the books that it would keep.

It follows `KernelBinary` and `KernelLauncher::DoLaunch` in PyPTO's runtime bindings. The Python side is PyPTO's own.
"""

import itertools
from dataclasses import dataclass, field
from types import SimpleNamespace

from pypto_moe.interfaces.runtime import npu
from pypto_moe.kernels import releases
from pypto_moe.kernels.releases import Release

STREAM = 0x5712EA
VARIANT_BYTES = 200_000_000
# These always read a tensor's value. test_schedules.py holds `reads_values` to the generated code.
READS = (
    "decode_layer",
    "experts_decode",
    "experts_list",
    "experts_plan",
    "experts_sorted",
    "grouped_plan",
    "grouped_matmul_finalize_routing",
)
# PyPTO has a table for each argument of changing length that two loops touch.
TABLED = ("slot_results", "results", "result_scales", "products")


def reads_values(kernel, options):
    return kernel in READS or not options.get("keeps_schedule", True)


@dataclass
class Compiled:
    schedules: set = field(default_factory=set)
    table_rows: int = 0
    is_launched: bool = False


class Launcher(list):
    """The launches that reached the device."""

    def __init__(self, torch_npu):
        self.torch_npu, self.compiled = torch_npu, {}
        self.freed_in_use, self.most_table_rows, self.binaries_are_empty = [], float("inf"), False

    @property
    def schedules(self):
        return sum(len(compiled.schedules) for compiled in self.compiled.values())

    def __call__(self, kernel, stream, tensors, definitions):
        import pypto

        named = {definition.name: tensor for definition, tensor in zip(definitions, tensors, strict=True)}
        from_tensor = {definition.name for definition in definitions if not definition.explicit_format}
        static = [
            (t.dtype, *(size for size, axis in itertools.zip_longest(t.shape, d.shape) if axis is not pypto.DYNAMIC))
            for d, t in zip(definitions, tensors, strict=True)
        ]
        layouts = [npu.storage_format(named[name]) for name in sorted(from_tensor)]
        variant = kernel.kmodule, *static, *layouts  # the two levels of PyPTO's cache of compiled kernels
        if variant not in self.compiled:
            kernel.compile(tensors, definitions)
            if self.binaries_are_empty:  # as with no ASCEND_HOME_PATH
                return
            self.torch_npu.outside_torch += VARIANT_BYTES
        compiled = self.compiled.setdefault(variant, Compiled())

        if releases.installed() >= Release.CANN_9_1:
            self._size_table(kernel, compiled, max((named[n].shape[0] for n in TABLED if n in named), default=0))
        kernel.alloc(1)
        assert all(tensor.shape == tensor.size() for tensor in tensors), "a launch would write out of bounds"

        options = kernel._runtime_options
        is_kept = (
            not reads_values(kernel.__name__, kernel.kwargs)
            if releases.installed() >= Release.CANN_9_1
            else "stitch_cfgcache_size" in options
        )
        if is_kept:
            compiled.schedules.add(tuple(tensor.shape for tensor in tensors))
        compiled.is_launched = True
        self.append(
            SimpleNamespace(
                kernel=kernel,
                stream=stream,
                tensors=tensors,
                named=named,
                from_tensor=from_tensor,
                variant=variant,
                options=options,
                is_kept=is_kept,
                current=list(self.torch_npu.current),
            )
        )

    def _size_table(self, kernel, compiled, rows):
        if rows > self.most_table_rows:
            raise RuntimeError("stitch results in excessive memory consumption")
        if rows > compiled.table_rows:
            if compiled.is_launched:
                self.freed_in_use.append((kernel.__name__, rows))
            compiled.table_rows = rows


def stand_ins(native):
    """What to replace, so that CPU tensors pose as the device's and their launches reach `native`."""
    import pypto
    from pypto.frontend.parser.entry import JitCallableWrapper

    return [
        (pypto.pypto_impl, "LaunchKernelTorch", native),
        (pypto.pypto_impl, "KernelModule", lambda kernel: object()),
        (JitCallableWrapper, "_kernel_module_cache", {}),  # or those objects would outlive a test
        (JitCallableWrapper, "alloc", staticmethod(lambda size: 0)),
        (JitCallableWrapper, "compile", lambda kernel, tensors, definitions: None),
        (npu, "holds", lambda tensor: True),
    ]
