"""Which of the wanted ops a loaded MoE layer gets, and why it does not get the others."""

from typing import Any, NamedTuple

from vllm import envs

from pypto_moe.interfaces.runtime import dispatch, targets
from pypto_moe.interfaces.runtime.launch import KernelError
from pypto_moe.interfaces.serving.trial import WIDENED, Unfit
from pypto_moe.interfaces.serving.widened_copy import WidenedCopy
from pypto_moe.interfaces.vllm_plugin.exchange import Exchange
from pypto_moe.interfaces.vllm_plugin.gate import Gate, find_gate
from pypto_moe.interfaces.vllm_plugin.layer import Layer, first
from pypto_moe.interfaces.vllm_plugin.model_code import ModelCode
from pypto_moe.interfaces.vllm_plugin.ops import BoundOps, ModelCodeOps
from pypto_moe.interfaces.vllm_plugin.probing import random_tokens
from pypto_moe.interfaces.vllm_plugin.shared_expert import SharedExpert
from pypto_moe.interfaces.vllm_plugin.switches import SEPARATE_OPS, Widening
from pypto_moe.interfaces.weights import widening_pays
from pypto_moe.kernels.tiling.problem import MAX_TOKENS


class Plan(NamedTuple):
    ops: tuple[str, ...]
    # "ours" is the default. Where it leaves the shared expert stock to keep an advantage, "fused" takes that in too.
    # WIDENED follows those if it is to be timed, and replaces them if it is forced.
    ways: dict[str, BoundOps]
    notes: list[str]


def _gate(block: Any, layer: Layer, exchange: Exchange) -> Gate:
    """Raises Unfit if no op could serve this layer."""
    server_obstacles = {
        **exchange.release.obstacles(),
        "LoRA is on": exchange.config.lora_config is not None,
        "VLLM_BATCH_INVARIANT is on": envs.VLLM_BATCH_INVARIANT,
    }
    if reason := first(server_obstacles) or first(layer.obstacles()):
        raise Unfit(reason)
    return find_gate(block, layer)


def _refusal(op: str, bound: BoundOps, exchange: Exchange) -> str | None:
    """What the op's own checks say of these weights. Nothing is launched."""
    if (most := max(bound.tokens_seen(op, exchange.max_tokens, exchange))) > MAX_TOKENS:
        return f"a batch may bring it {most} tokens, and it takes {MAX_TOKENS}"
    x = random_tokens(bound.layer, 1, bound.layer.hidden)
    try:
        with dispatch.intercept(lambda launch: None, targets.target_chip(x)):
            getattr(bound, op)(*bound.inputs(op, x))
    except (ValueError, TypeError, KernelError) as error:
        return str(error)
    return None


def _shared_expert(layer: Layer, gate: Gate, exchange: Exchange) -> tuple[SharedExpert | None, str | None]:
    """The shared expert, or why we cannot run it."""
    if layer.shared is None:
        return None, "there is no shared expert"
    try:
        shared = SharedExpert(layer)
    except Unfit as reason:
        return None, str(reason)
    refusal = _refusal("ffn_shared_expert_quant", BoundOps(layer, gate, shared, routes=False), exchange)
    return (None, refusal) if refusal else (shared, None)


def _advantage(layer: Layer, shared: SharedExpert, widening: Widening) -> str | None:
    """Why the stock shared expert is the default. One that the user has us widen is ours in any case."""
    return None if widening is Widening.ALWAYS and shared.int8_shape() else first(layer.shared_advantages())


def _routing_obstacle(layer: Layer, gate: Gate, exchange: Exchange) -> str | None:
    return (
        first(layer.routing_obstacles())
        or first(
            {
                "its routes do not fit the logits' place": (exchange.may_move_rows or layer.shared_tokens.differ)
                and 2 * layer.router.top_k > len(gate.module.weight)
            }
        )
        or _refusal("select_experts", BoundOps(layer, gate, None, routes=True), exchange)
    )


def _fusion(layer: Layer, gate: Gate, exchange: Exchange, widening: Widening) -> Plan:
    """The deepest launch of `moe_fusion` that fits."""
    notes = []
    if unrouted := _routing_obstacle(layer, gate, exchange):
        notes.append(f"the top-k stays stock: {unrouted}")
    shared, unshared = _shared_expert(layer, gate, exchange)
    ways = {"ours": BoundOps(layer, gate, shared, routes=not unrouted)}
    advantage = shared and _advantage(layer, shared, widening)
    if advantage and unrouted:
        notes.append(f"the shared expert is ours, though `auto` may measure the stock one faster: {advantage}")
    elif advantage:
        ways = {"ours": BoundOps(layer, gate, None, routes=True), "fused": ways["ours"]}
        notes.append(f"the shared expert stays stock, unless `auto` measures ours faster: {advantage}")
    elif unshared and layer.shared is not None:
        notes.append(f"the shared expert stays stock: {unshared}")
    if not (ways["ours"].routes or ways["ours"].shared):
        return Plan(
            (), {}, [*notes, "not moe_fusion: it would replace the gate alone, which a single stock op does faster"]
        )
    for bound in ways.values():
        if refusal := _refusal("moe_fusion", bound, exchange):
            return Plan((), {}, [f"not moe_fusion: {refusal}"])
    steps = ["gate", *["top-k"] * ways["ours"].routes, *["shared expert"] * bool(ways["ours"].shared)]
    return Plan(("moe_fusion",), ways, [f"in one launch: {', '.join(steps)}", *notes])


def _expert_obstacle(layer: Layer, exchange: Exchange) -> str | None:
    return first(
        {
            **layer.expert_obstacles(),
            "tokens travel by MC2 or all-to-all": True not in exchange.all_gathers,
            "sequence parallelism is on": exchange.sequence_parallel,
        }
    )


def _with_copy(plan: Plan, widening: Widening) -> Plan:
    """Adds the way that reads a widened copy, where that is wanted. The copy is not made yet."""
    *_, deepest = plan.ways.values()
    runs_shared = not {"moe_fusion", "ffn_shared_expert_quant"}.isdisjoint(plan.ops)
    shape = deepest.shared.int8_shape() if deepest.shared and runs_shared else None
    if widening is Widening.ALWAYS and not shape:
        return plan._replace(notes=[*plan.notes, "not widened: our ops run no W8A8 shared expert here"])
    if not shape or widening is Widening.NEVER or (widening is Widening.TIMED and not widening_pays(*shape)):
        return plan
    layer = deepest.layer
    copy = WidenedCopy(layer.shared, layer.config.in_dtype)
    widened = {WIDENED: BoundOps(layer, deepest.stock_gate, deepest.shared, deepest.routes, copy)}
    return plan._replace(ways=widened if widening is Widening.ALWAYS else plan.ways | widened)


def plan_layer(block: Any, layer: Layer, wanted: tuple[str, ...], exchange: Exchange, widening: Widening) -> Plan:
    """Raises Unfit if no op could serve this layer."""
    gate = _gate(block, layer, exchange)
    ops, ways, notes = _fusion(layer, gate, exchange, widening) if "moe_fusion" in wanted else Plan((), {}, [])
    others = [op for op in wanted if op == "fused_experts" or (op in SEPARATE_OPS and not ops)]
    shared, unshared = _shared_expert(layer, gate, exchange) if "ffn_shared_expert_quant" in others else (None, None)
    if shared and "moe_fusion" in wanted:  # only an op asked for in place of the fused one gives up an advantage
        unshared = _advantage(layer, shared, widening)
    ways = ways or {"ours": BoundOps(layer, gate, shared, routes=False)}
    obstacles = {
        "select_experts": first(layer.routing_obstacles()),
        "ffn_shared_expert_quant": unshared,
        "fused_experts": _expert_obstacle(layer, exchange),
    }
    for op in others:
        if reason := obstacles.get(op) or _refusal(op, ways["ours"], exchange):
            notes.append(f"not {op}: {reason}")
        else:
            ops += (op,)
    if "fused_experts" in ops and False in exchange.all_gathers:
        notes.append("fused_experts only in batches that travel by all-gather")
    return _with_copy(Plan(ops, ways, notes), widening)


def plan_model_code(code: ModelCode, layer: Layer, exchange: Exchange) -> Plan:
    """Raises Unfit unless the model's launch can take the place of the gate, the top-k and any shared expert."""
    gate = _gate(code.block, layer, exchange)
    if reason := _routing_obstacle(layer, gate, exchange):
        raise Unfit(f"the top-k must stay stock: {reason}")
    shared, reason = _shared_expert(layer, gate, exchange)
    if layer.shared is not None and not shared:
        raise Unfit(f"the shared expert must stay stock: {reason}")
    if reason := _refusal("moe_fusion", ModelCodeOps(code, layer, gate, shared, None), exchange):
        raise Unfit(f"{code.name} fails: {reason}")
    notes = [f"in one launch: gate, top-k{', shared expert' if shared else ''}", f"called by {code.name}"]
    if advantage := shared and first(layer.shared_advantages()):
        notes.append(f"the stock shared expert may be faster: {advantage}")
    shape = shared.int8_shape() if shared and code.widen else None
    copy = WidenedCopy(layer.shared, layer.config.in_dtype) if shape and widening_pays(*shape) else None
    return Plan(("moe_fusion",), {WIDENED if copy else "ours": ModelCodeOps(code, layer, gate, shared, copy)}, notes)
