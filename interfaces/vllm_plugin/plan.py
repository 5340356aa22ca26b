"""Which of the wanted ops a loaded MoE block gets, and why it does not get the others."""

from typing import Any, NamedTuple

from vllm import envs
from vllm_ascend.ascend_config import get_ascend_config
from vllm_ascend.ascend_forward_context import MoECommType
from vllm_ascend.utils import is_310p

from pypto_moe.interfaces.runtime import dispatch
from pypto_moe.interfaces.runtime.launch import KernelError
from pypto_moe.interfaces.vllm_plugin.layout import Layout
from pypto_moe.interfaces.vllm_plugin.ops import BoundOps
from pypto_moe.interfaces.vllm_plugin.switches import SEPARATE_OPS
from pypto_moe.kernels.tiling.problem import MAX_TOKENS

# Each is a gate and then the experts, and nothing else. A subclass counts as long as it keeps that `forward`.
KNOWN_FORWARDS = ("Glm4MoE.forward", "DeepseekV2MoE.forward", "Qwen3MoeSparseMoeBlock.forward")


class Replacement(NamedTuple):
    ops: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


def _first(reasons: dict[str, Any]) -> str | None:
    return next((reason for reason, applies in reasons.items() if applies), None)


def _scheme(module: Any) -> str:
    method = getattr(module, "quant_method", None)
    return type(getattr(method, "quant_method", method)).__name__


def _server_obstacle(config: Any, layout: Layout) -> str | None:
    ascend = get_ascend_config()
    balances = config.parallel_config.enable_eplb or ascend.eplb_config.dynamic_eplb
    return _first(
        {
            "PyPTO does not run on a 310P": is_310p(),
            "LoRA is on": config.lora_config is not None,
            "dynamic expert balancing is on": balances,
            "expert_map_path is set": ascend.eplb_config.expert_map_path,
            "mix_placement is on": ascend.mix_placement,
            "multistream_overlap_gate is on": ascend.multistream_overlap_gate,
            "weight prefetch is on": ascend.weight_prefetch_config.enabled,
            "xlite is on": ascend.xlite_graph_config.enabled,
            "fused MC2 is on": MoECommType.FUSED_MC2 in layout.exchanges,
            "enable_return_routed_experts is on": config.model_config.enable_return_routed_experts,
            "VLLM_BATCH_INVARIANT is on": envs.VLLM_BATCH_INVARIANT,
        }
    )


def _block_obstacle(block: Any) -> str | None:
    if type(block).forward.__qualname__ not in KNOWN_FORWARDS:
        return f"{type(block).__name__} is not a GLM, DeepSeek or Qwen3 MoE block"
    layer = block.experts
    return _first(
        {
            f"the experts use {_scheme(layer)}, not W8A8_DYNAMIC": _scheme(layer) != "AscendW8A8DynamicFusedMoEMethod",
            "the block splits its tokens among ranks": layer.is_sequence_parallel,
            "the activation is not plain SwiGLU": layer.activation.value != "silu" or layer.swiglu_limit,
            "the routing is custom": layer.custom_routing_function is not None or layer.tid2eid is not None,
            "there are zero experts": getattr(layer, "zero_expert_num", 0),
            "the routing weights apply to the input": layer.apply_router_weight_on_input,
            "the shared expert has a gate": getattr(layer._shared_experts, "expert_gate", None) is not None,
        }
    )


def _layout_obstacle(op: str, layout: Layout) -> str | None:
    most = max(layout.tokens_seen(op, layout.max_tokens))
    needs_gather = op in ("moe_fusion", "fused_experts")
    return _first(
        {
            "tokens travel by MC2 or all-to-all": needs_gather and MoECommType.ALLGATHER not in layout.exchanges,
            "sequence parallelism is on": needs_gather and layout.sequence_parallel,
            "ranks gather their tokens between the gate and the top-k": op == "moe_fusion"
            and layout.gathered_ranks > 1,
            f"a batch may bring it {most} tokens, and it takes {MAX_TOKENS}": most > MAX_TOKENS,
        }
    )


def _weight_obstacle(op: str, block: Any) -> str | None:
    """What the op's own checks say of these weights. Nothing is launched."""
    if op in ("moe_fusion", "ffn_shared_expert_quant"):
        shared = block.experts._shared_experts
        if shared is None:
            return "there is no shared expert"
        for linear in (shared.gate_up_proj, shared.down_proj):
            if _scheme(linear) != "AscendW8A8DynamicLinearMethod":
                return f"the shared expert uses {_scheme(linear)}, not W8A8_DYNAMIC"
    bound = BoundOps(block)
    x = bound.example()
    try:
        with dispatch.intercept(lambda launch: None, dispatch.target_chip(x)):
            bound.rehearse(op, x)
    except (ValueError, TypeError, KernelError) as error:
        return str(error)
    return None


def plan_block(block: Any, wanted: tuple[str, ...], config: Any, layout: Layout) -> Replacement:
    if reason := _server_obstacle(config, layout) or _block_obstacle(block):
        return Replacement(notes=(reason,))
    ops: list[str] = []
    notes = []
    for op in wanted:
        if op in SEPARATE_OPS and "moe_fusion" in ops and layout.exchanges == {MoECommType.ALLGATHER}:
            continue  # moe_fusion does its work in every batch
        if reason := _layout_obstacle(op, layout) or _weight_obstacle(op, block):
            notes.append(f"not {op}: {reason}")
            continue
        ops.append(op)
        if op in ("moe_fusion", "fused_experts") and len(layout.exchanges) > 1:
            notes.append(f"{op} only in batches that travel by all-gather")
    return Replacement(tuple(ops), tuple(notes))
