"""`MoELayer`: router, shared expert and routed experts as one module."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pypto_moe.interfaces import checks
from pypto_moe.interfaces.layer.checkpoint import Checkpoint
from pypto_moe.interfaces.layer.shard import Shard, pack
from pypto_moe.interfaces.layer.source import Source
from pypto_moe.interfaces.layer.transformers_block import TransformersBlock
from pypto_moe.interfaces.ops.ffn_shared_expert_quant import ffn_shared_expert_quant
from pypto_moe.interfaces.ops.fused_experts import fused_experts
from pypto_moe.interfaces.ops.gate import gate
from pypto_moe.interfaces.ops.moe_fusion import moe_fusion
from pypto_moe.interfaces.ops.select_experts import select_experts
from pypto_moe.interfaces.runtime import npu
from pypto_moe.interfaces.weights import to_nz


def _shard(group: "dist.ProcessGroup | None", parallel: str) -> Shard:
    checks.one_of("parallel", parallel, ("tensor", "expert"))
    if group is None:
        return Shard(parallel=parallel)
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a ProcessGroup that this rank is in, got {type(group).__name__}")
    return Shard(group.rank(), group.size(), parallel)


class MoELayer(torch.nn.Module):
    """[..., H] -> [..., H], for inference. Build it with `from_transformers` or `from_checkpoint`."""

    _version = 1  # of the buffers' names and layouts; torch records it in a state_dict

    gate_weight: Tensor
    bias: Tensor | None
    expert_map: Tensor | None
    w13: Tensor
    w13_scale: Tensor | None
    w2: Tensor
    w2_scale: Tensor | None
    shared_w13: Tensor
    shared_w13_scale: Tensor
    shared_w2: Tensor
    shared_w2_scale: Tensor

    def __init__(
        self,
        source: Source,
        quant: str | None,
        shard: Shard,
        group: "dist.ProcessGroup | None" = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        checks.one_of("quant", quant, ("w8a8", None))
        checks.one_of("dtype", dtype, (*checks.FLOAT16, None))
        self.config, self.quant, self.shard, self.group = source.config, quant, shard, group
        gate_weight, bias, *_ = source.gates()
        local = shard.experts(self.config.experts)
        stored = source.projection(local[0], "up_proj", slice(0, 1)).weight.dtype
        self.dtype = dtype or (stored if stored in checks.FLOAT16 else torch.bfloat16)
        if str(device).partition(":")[0] == "npu" and not npu.available():  # this also teaches torch the name
            raise RuntimeError(
                f"device={device!r} needs an NPU and torch_npu, and one of them is missing or cannot load. Install "
                "'pypto-moe[npu]' and CANN, or pass device='cpu'. `pypto-moe doctor` says what is wrong."
            )
        device = torch.device(gate_weight.device if device is None else device)

        weight_dtype = torch.int8 if quant else self.dtype
        buffers = pack(source, local, shard, weight_dtype, device)
        if self.config.shared_experts:
            buffers |= {f"shared_{name}": t for name, t in pack(source, [None], shard, weight_dtype, device).items()}
        gate_dtype = torch.bfloat16 if gate_weight.dtype == self.dtype == torch.bfloat16 else torch.float32
        buffers["gate_weight"] = gate_weight.to(device, gate_dtype, copy=True).contiguous()
        buffers["bias"] = None if bias is None else bias.to(device, torch.float32, copy=True)
        places = [local.index(expert) if expert in local else -1 for expert in range(self.config.experts)]
        buffers["expert_map"] = torch.tensor(places, dtype=torch.int32, device=device) if -1 in places else None
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)

        no_tokens = torch.empty(0, self.config.hidden, dtype=self.dtype, device=device)
        self.routed(no_tokens, *self.route(no_tokens)[:2])  # the ops check their limits now, and launch nothing

    @classmethod
    def from_transformers(
        cls,
        block: torch.nn.Module,
        quant: str | None = "w8a8",
        *,
        group: "dist.ProcessGroup | None" = None,
        parallel: str = "tensor",
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> "MoELayer":
        """A replacement for the MoE block of a Glm4Moe, DeepseekV3 or Qwen3Moe model. The block is not changed."""
        return cls(TransformersBlock(block), quant, _shard(group, parallel), group, dtype, device)

    @classmethod
    def from_checkpoint(
        cls,
        path: str | os.PathLike[str],
        layer: int,
        quant: str | None = "w8a8",
        *,
        group: "dist.ProcessGroup | None" = None,
        parallel: str = "tensor",
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> "MoELayer":
        """One layer of a Hugging Face folder. Each rank of `group` reads only its own share."""
        return cls(Checkpoint(Path(path).expanduser(), layer), quant, _shard(group, parallel), group, dtype, device)

    def _in_16_bits(self, x: Tensor) -> Tensor:
        return x if self.quant and x.dtype in checks.FLOAT16 else x.to(self.dtype)

    def _shared_expert(self, x: Tensor) -> Tensor:
        if self.quant:
            return ffn_shared_expert_quant(x, **self._shared_weights())
        ids = x.new_zeros(x.shape[0], 1, dtype=torch.int32)
        return fused_experts(x, self.shared_w13, self.shared_w2, torch.ones_like(ids, dtype=torch.float32), ids)

    def _shared_weights(self) -> dict[str, Any]:
        return {name: getattr(self, f"shared_{name}") for name in ("w13", "w13_scale", "w2", "w2_scale")}

    def route(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """For tokens [T, H]: their experts' weights and ids, and this rank's result of the shared expert."""
        has_shared, routing = self.config.shared_experts > 0, self.config.routing
        if has_shared and self.quant and x.dtype in checks.FLOAT16:
            return moe_fusion(self.gate_weight, x, e_score_bias=self.bias, **routing, **self._shared_weights())
        weights, ids = select_experts(gate(x, self.gate_weight), e_score_correction_bias=self.bias, **routing)
        return weights, ids, self._shared_expert(self._in_16_bits(x)) if has_shared else None

    def routed(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        """This rank's part of the routed experts' sum."""
        return fused_experts(
            *(self._in_16_bits(x), self.w13, self.w2, weights, ids),
            w13_scale=self.w13_scale,
            w2_scale=self.w2_scale,
            expert_map=self.expert_map,
        )

    def forward(self, hidden_states: Tensor) -> Tensor:
        leading = ("...",) * (hidden_states.dim() - 1) if isinstance(hidden_states, Tensor) else ()
        checks.tensor("hidden_states", hidden_states, checks.FLOAT, (*leading, self.config.hidden), self.w2.device)
        x = hidden_states.reshape(-1, self.config.hidden)
        weights, ids, shared = self.route(x)
        out = self.routed(x, weights, ids)
        if shared is not None and self.shard.parallel == "tensor":  # a partial sum, like `out`
            out += shared
        if self.shard.ranks > 1:
            dist.all_reduce(out, group=self.group)
        if shared is not None and self.shard.parallel == "expert":  # whole on every rank
            out += shared
        return out.to(hidden_states.dtype).view(hidden_states.shape)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "MoELayer":
        """Follow a model to another device, but not to another dtype, which would narrow the bias and the scales."""
        for name, tensor in self.named_buffers():
            result = fn(tensor)
            if result.dtype != tensor.dtype:
                result = tensor.to(result.device)
            setattr(self, name, to_nz(result) if name.endswith(("w13", "w2")) and result is not tensor else result)
        return self

    def extra_repr(self) -> str:
        return f"{self.config}, quant={self.quant}, {self.shard}"
