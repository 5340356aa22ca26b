"""Mixture-of-Experts kernels for Huawei Ascend NPUs, written in PyPTO."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

import wrapt

if TYPE_CHECKING:
    from pypto_moe.interfaces import reference as reference
    from pypto_moe.interfaces.layer.module import MoELayer as MoELayer
    from pypto_moe.interfaces.layer.transformers.experts import register_transformers as register_transformers
    from pypto_moe.interfaces.ops.ffn_shared_expert_quant import ffn_shared_expert_quant as ffn_shared_expert_quant
    from pypto_moe.interfaces.ops.fused_experts import fused_experts as fused_experts
    from pypto_moe.interfaces.ops.gate import gate as gate
    from pypto_moe.interfaces.ops.grouped_matmul import (
        grouped_matmul_finalize_routing as grouped_matmul_finalize_routing,
    )
    from pypto_moe.interfaces.ops.moe_fusion import logits_and_shared as logits_and_shared
    from pypto_moe.interfaces.ops.moe_fusion import moe_fusion as moe_fusion
    from pypto_moe.interfaces.ops.moe_fusion_pto import moe_fusion_pto as moe_fusion_pto
    from pypto_moe.interfaces.ops.moe_layer import moe_layer as moe_layer
    from pypto_moe.interfaces.ops.select_experts import select_experts as select_experts
    from pypto_moe.interfaces.runtime.launch import KernelError as KernelError
    from pypto_moe.interfaces.vllm_plugin.entry import register_vllm as register_vllm
    from pypto_moe.interfaces.vllm_plugin.model_code import fuse_vllm_block as fuse_vllm_block
    from pypto_moe.interfaces.warmup import warmup as warmup
    from pypto_moe.interfaces.weights import dequantize as dequantize
    from pypto_moe.interfaces.weights import pack_int4 as pack_int4
    from pypto_moe.interfaces.weights import quantize_mx as quantize_mx
    from pypto_moe.interfaces.weights import quantize_per_channel as quantize_per_channel
    from pypto_moe.interfaces.weights import repack_int4 as repack_int4
    from pypto_moe.interfaces.weights import to_nz as to_nz

# Names load on first use: `pypto-moe doctor` must start where `import torch` fails, and vLLM imports
# its plugins in every process.
_HOMES = {
    "KernelError": "runtime.launch",
    "MoELayer": "layer.module",
    "dequantize": "weights",
    "ffn_shared_expert_quant": "ops.ffn_shared_expert_quant",
    "fuse_vllm_block": "vllm_plugin.model_code",
    "fused_experts": "ops.fused_experts",
    "gate": "ops.gate",
    "grouped_matmul_finalize_routing": "ops.grouped_matmul",
    "logits_and_shared": "ops.moe_fusion",
    "moe_fusion": "ops.moe_fusion",
    "moe_fusion_pto": "ops.moe_fusion_pto",
    "moe_layer": "ops.moe_layer",
    "pack_int4": "weights",
    "repack_int4": "weights",
    "quantize_mx": "weights",
    "quantize_per_channel": "weights",
    "reference": "reference",
    "register_transformers": "layer.transformers.experts",
    "register_vllm": "vllm_plugin.entry",
    "select_experts": "ops.select_experts",
    "to_nz": "weights",
    "warmup": "warmup",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'pypto_moe' has no attribute {name!r}")
    importlib.import_module("torch")  # before any module of ours, so that the operators are registered
    module = importlib.import_module(f"pypto_moe.interfaces.{_HOMES[name]}")
    globals()[name] = module if name == "reference" else getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__


@wrapt.when_imported("torch")
def _register_operators(_: object) -> None:
    """A saved program finds `torch.ops.pypto_moe` by name, so those must exist once torch and we are both imported."""
    if not any(name.startswith("pypto_moe.") for name in list(sys.modules)):  # or a module of ours is half imported
        for home in _HOMES.values():
            if home.startswith("ops."):
                importlib.import_module(f"pypto_moe.interfaces.{home}")
