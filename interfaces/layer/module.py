"""`MoELayer`: router, shared expert and routed experts as one module."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pypto_moe.interfaces.layer import state
from pypto_moe.interfaces.layer.checkpoint.source import Checkpoint
from pypto_moe.interfaces.layer.messages import KEEPING_16_BITS
from pypto_moe.interfaces.layer.shard import Shard, pack
from pypto_moe.interfaces.layer.source import Source
from pypto_moe.interfaces.layer.transformers import convention
from pypto_moe.interfaces.layer.transformers.block import TransformersBlock
from pypto_moe.interfaces.ops import checks
from pypto_moe.interfaces.ops.ffn_shared_expert_quant import ffn_shared_expert_quant
from pypto_moe.interfaces.ops.formats import has_scales
from pypto_moe.interfaces.ops.fused_experts import fused_experts
from pypto_moe.interfaces.ops.gate import gate
from pypto_moe.interfaces.ops.moe_fusion import moe_fusion
from pypto_moe.interfaces.ops.moe_layer import moe_layer
from pypto_moe.interfaces.ops.select_experts import select_experts
from pypto_moe.interfaces.runtime import npu
from pypto_moe.interfaces.runtime.log import warn_once
from pypto_moe.interfaces.weights import to_nz

FFN_TENSORS = ("w13", "w13_scale", "w2", "w2_scale")


def _shard(group: "dist.ProcessGroup | None", parallel: str) -> Shard:
    checks.one_of("parallel", parallel, state.PARALLELS)
    if group is None:
        return Shard(parallel=parallel)
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a ProcessGroup that this rank is in, got {type(group).__name__}")
    return Shard(group.rank(), group.size(), parallel)


class MoELayer(torch.nn.Module):
    """[..., H] -> [..., H], for inference. Build it with `from_transformers` or `from_checkpoint`."""

    _version = state.VERSION  # torch records it in a state_dict
    _tied_weights_keys = convention.Unsavable()

    gate_weight: Tensor
    bias: Tensor | None
    tid2eid: Tensor | None
    expert_map: Tensor | None
    w13: Tensor
    w13_scale: Tensor | None
    w2: Tensor
    w2_scale: Tensor | None
    shared_w13: Tensor | None
    shared_w13_scale: Tensor | None
    shared_w2: Tensor | None
    shared_w2_scale: Tensor | None
    shared_gate_weight: Tensor | None

    # Set where the layer stands in for a transformers block.
    _router_name: str | None = None
    _result_ranks: tuple[int, int] | None = None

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
        gate_weight, bias, tid2eid, shared_gate_weight = source.gates()
        local = shard.experts(self.config.experts)
        stored = source.projection(local[0], "up_proj", slice(0, 1)).weight.dtype
        self.dtype = dtype or (stored if stored in checks.FLOAT16 else torch.bfloat16)
        if str(device).partition(":")[0] == "npu" and npu.why_unreachable():  # this also teaches torch the name
            raise RuntimeError(
                f"device={device!r} needs an NPU and torch_npu, and one of them is missing or cannot load. Install "
                "torch_npu and CANN, or pass device='cpu'. `pypto-moe doctor` says what is wrong."
            )
        device = torch.device(gate_weight.device if device is None else device)

        def weight_dtype(shared: bool) -> torch.dtype:
            return torch.int8 if quant and not source.keeps_16_bits(shared) else self.dtype

        def gate_copy(weight: Tensor) -> Tensor:
            kept = torch.bfloat16 if weight.dtype == self.dtype == torch.bfloat16 else torch.float32
            return weight.to(device, kept, copy=True).contiguous()

        buffers = pack(source, local, shard, weight_dtype(False), device)
        shared = pack(source, [None], shard, weight_dtype(True), device) if self.config.shared_experts else {}
        buffers |= {f"shared_{name}": shared.get(name) for name in buffers}
        buffers["gate_weight"] = gate_copy(gate_weight)
        buffers["shared_gate_weight"] = None if shared_gate_weight is None else gate_copy(shared_gate_weight)
        buffers["bias"] = None if bias is None else bias.to(device, torch.float32, copy=True)
        if tid2eid is not None:
            checks.values_within("tid2eid", tid2eid, 0, self.config.experts - 1)
        buffers["tid2eid"] = None if tid2eid is None else tid2eid.to(device, torch.int32, copy=True).contiguous()
        places = [local.index(expert) if expert in local else -1 for expert in range(self.config.experts)]
        buffers["expert_map"] = torch.tensor(places, dtype=torch.int32, device=device) if -1 in places else None
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)

        no_tokens = torch.empty(0, self.config.hidden, dtype=self.dtype, device=device)
        no_ids = torch.empty(0, dtype=torch.int32, device=device)
        self.routed(no_tokens, *self.route(no_tokens, no_ids)[:2])  # the ops check their limits now, and launch nothing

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
        """A replacement for a model's MoE block, if a trial proves that it computes the same. The block is kept."""
        with torch.device("cpu"):  # whatever the caller's default device is
            share, source = _shard(group, parallel), TransformersBlock(block)
            layer = cls(source, quant, share, group, dtype, device)
        if quant and source.tensors.in_int8 != source.tensors.in_experts:
            warn_once(f"{source.where}: experts converted to int8. {KEEPING_16_BITS}")
        layer._router_name, layer._result_ranks = source.tensors.router, source.result_ranks
        layer.add_module(layer._router_name, convention.hollow_router(block.get_submodule(layer._router_name)))
        return layer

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
        """One layer of a Hugging Face folder or hub id. Each rank of `group` reads only its own share."""
        with torch.device("cpu"):  # safetensors puts what it reads on the default device
            share, source = _shard(group, parallel), Checkpoint(path, layer)
            built = cls(source, quant, share, group, dtype, device)
        source.log_conversions(quant)
        return built

    def _dtype_for(self, x: Tensor, weight: Tensor | None) -> torch.dtype:
        """int8 weights take either 16-bit type, and 16-bit weights only their own."""
        takes_either = weight is None or has_scales(weight)
        return x.dtype if takes_either and x.dtype in checks.FLOAT16 else self.dtype

    def _routing(self, input_ids: Tensor | None) -> dict[str, Any]:
        routing = self.config.routing.keywords()
        if self.tid2eid is None:
            return routing
        if input_ids is None:
            raise ValueError("input_ids must be given, since this layer routes by token id, got None")
        return routing | {"tid2eid": self.tid2eid, "input_ids": input_ids}

    def _route(
        self, x: Tensor, input_ids: Tensor | None, logits: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        routing, narrow = self._routing(input_ids), x.to(self._dtype_for(x, self.shared_w2))
        ffn: dict[str, Any] = {name: getattr(self, f"shared_{name}") for name in FFN_TENSORS}
        if self.shared_w2 is not None:
            ffn |= self.config.shared_activation.keywords() | {"shared_gate_weight": self.shared_gate_weight}
        if narrow.dtype == x.dtype:
            return moe_fusion(self.gate_weight, x, e_score_bias=self.bias, router_logits_out=logits, **routing, **ffn)
        # Rounding the tokens for `moe_fusion` could change their experts.
        weights, ids = select_experts(gate(x, self.gate_weight, logits), e_score_correction_bias=self.bias, **routing)
        return weights, ids, None if self.shared_w2 is None else ffn_shared_expert_quant(narrow, **ffn)

    def route(self, x: Tensor, input_ids: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor | None]:
        """For tokens [T, H]: their experts' weights and ids, and this rank's result of the shared expert."""
        return self._route(x, input_ids, None)

    def routed(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        """This rank's part of the routed experts' sum."""
        return fused_experts(
            *(x.to(self._dtype_for(x, self.w2)), self.w13, self.w2, weights, ids),
            w13_scale=self.w13_scale,
            w2_scale=self.w2_scale,
            expert_map=self.expert_map,
            **self.config.activation.keywords(),
        )

    def _is_one_call(self, x: Tensor) -> bool:
        """Whether `moe_layer` gives what the separate ops do."""
        if any(self._dtype_for(x, weight) != x.dtype for weight in (self.w2, self.shared_w2)):
            return False
        if self.shared_w2 is None:
            return True
        is_repeated = self.shard.parallel == "expert" and self.shard.ranks > 1  # the all-reduce would multiply it
        return not is_repeated and self.config.shared_activation == self.config.activation

    def _reduced(self, out: Tensor) -> Tensor:
        if self.shard.ranks > 1:
            dist.all_reduce(out, group=self.group)
        return out

    def _in_one_call(self, x: Tensor, input_ids: Tensor | None) -> Tensor:
        names = *FFN_TENSORS, *(f"shared_{name}" for name in FFN_TENSORS), "shared_gate_weight", "expert_map"
        keywords = {name: getattr(self, name) for name in names} | self._routing(input_ids)
        keywords |= self.config.activation.keywords()
        return self._reduced(moe_layer(x, self.gate_weight, e_score_correction_bias=self.bias, **keywords))

    def forward(self, hidden_states: Tensor, input_ids: Tensor | None = None) -> Any:
        """`input_ids` has one id for each token. Only a layer that routes by token id reads it."""
        leading = ("...",) * (hidden_states.dim() - 1) if isinstance(hidden_states, Tensor) else ()
        checks.tensor("hidden_states", hidden_states, checks.FLOAT, (*leading, self.config.hidden), self.w2.device)
        x = hidden_states.reshape(-1, self.config.hidden)
        router = getattr(self, self._router_name) if self._router_name else None
        is_watched = router is not None and len(router._forward_hooks) > 0
        input_ids, logits = input_ids.flatten() if isinstance(input_ids, Tensor) else input_ids, None
        if is_watched or self._result_ranks:
            logits = x.new_empty(x.shape[0], self.config.experts, dtype=torch.float32)
        elif self._is_one_call(x):
            return self._in_one_call(x, input_ids).view(hidden_states.shape)
        weights, ids, shared = self._route(x, input_ids, logits)
        if router is not None and is_watched:
            router(x, results=(logits, weights, ids.long()))

        out = self.routed(x, weights, ids)
        if shared is not None and self.shard.parallel == "tensor":  # a partial sum, like `out`
            out += shared
        out = self._reduced(out)
        if shared is not None and self.shard.parallel == "expert":  # whole on every rank
            out += shared
        out = out.to(hidden_states.dtype)
        if logits is None or self._result_ranks is None:
            return out.view(hidden_states.shape)
        results = zip((out, logits), self._result_ranks, strict=True)
        return tuple(convention.with_rank(rows, rank, hidden_states) for rows, rank in results)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + state.SHARE] = state.share_of(self.shard)

    def _fit(self, stored: dict[str, Any], prefix: str, metadata: dict[str, Any]) -> None:
        state.to_buffers(stored, prefix, metadata.get("version"), self.shard, self.shared_w2)
        state.fit_to(self._buffers, stored, prefix, metadata.get("assign_to_params_buffers", False))

    def _load_from_state_dict(self, stored: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any) -> None:
        self._fit(stored, prefix, metadata)
        super()._load_from_state_dict(stored, prefix, metadata, *rest)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """As in torch, but a state that is refused leaves the layer unchanged."""
        if strict and isinstance(state_dict, Mapping):
            stored, metadata = dict(state_dict), getattr(state_dict, "_metadata", {}).get("", {})
            self._fit(stored, "", metadata | {"assign_to_params_buffers": assign})
            state.require_keys(stored.keys(), self.state_dict().keys() - {state.SHARE})
        return super().load_state_dict(state_dict, strict, assign)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "MoELayer":
        """Follow a model to another device, but not to another dtype, which would narrow the bias and the scales."""
        for name, tensor in self.named_buffers(recurse=False):
            result = fn(tensor)
            if result.dtype != tensor.dtype:
                result = tensor.to(result.device)
            setattr(self, name, to_nz(result) if name.endswith(("w13", "w2")) and result is not tensor else result)
        return self

    def extra_repr(self) -> str:
        return f"{self.config}, quant={self.quant}, {self.shard}"
