"""Each kernel's tensors by name, in the order of its signature. Reading this imports neither PyPTO nor torch."""

from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property


class Role(Enum):
    INPUT = auto()
    WEIGHT = auto()  # an input that may be NZ
    OUTPUT = auto()
    SCRATCH = auto()  # only passes values within the launch


INPUT, WEIGHT, OUTPUT, SCRATCH = Role


@dataclass(frozen=True)
class Kernel:
    name: str  # of its module in this package and of its function, or "module:function"
    tensors: dict[str, Role]
    per_token: tuple[str, ...] = ()  # the tensors along whose rows a launch may be cut
    per_expert: tuple[str, ...] = ()
    plans: bool = False  # the next launch's loop bounds are among its outputs

    def __str__(self) -> str:
        return self.name

    def __hash__(self) -> int:
        return hash(self.name)

    @cached_property
    def first(self) -> str:
        return next(iter(self.tensors))

    @cached_property
    def weights(self) -> tuple[str, ...]:
        return tuple(name for name, role in self.tensors.items() if role is WEIGHT)


_LINEARS = {"w13": WEIGHT, "w13_scale": INPUT, "w2": WEIGHT, "w2_scale": INPUT}
_EXPERTS = _LINEARS | {"w13_smooth": INPUT, "w2_smooth": INPUT}
_SHARED = _LINEARS | {"shared_gate_weight": INPUT}
_ROUTER = dict.fromkeys(("bias", "tid2eid", "input_ids"), INPUT)
ROUTES = ("topk_weights", "topk_ids")
_ROUTES = dict.fromkeys(ROUTES, OUTPUT)

GATE = Kernel(
    "gate",
    {"hidden_states": INPUT, "gate_weight": WEIGHT, "router_logits": OUTPUT, "dummy_value": INPUT},
    per_token=("hidden_states", "router_logits"),
)
SELECT_EXPERTS = Kernel(
    "select_experts",
    {"router_logits": INPUT, **_ROUTER, **_ROUTES, "dummy_value": INPUT},
    per_token=("router_logits", "input_ids", *_ROUTES),
)
SHARED_EXPERT = Kernel(
    "ffn_shared_expert_quant",
    {"hidden_states": INPUT, **_SHARED, "ffn_res": OUTPUT, "dummy_value": INPUT},
    per_token=("hidden_states", "ffn_res"),
)
MOE_FUSION = Kernel(
    "moe_fusion",
    {"hidden_states": INPUT, "gate_weight": WEIGHT, **_ROUTER, **_SHARED}
    | {**_ROUTES, "ffn_res": OUTPUT, "router_logits": OUTPUT, "dummy_value": INPUT},
    per_token=("hidden_states", "input_ids", *_ROUTES, "ffn_res", "router_logits"),
)
_WIDE = {"w13_wide": SCRATCH, "w2_wide": SCRATCH}
EXPERTS_DECODE = Kernel(
    "experts_decode",
    {"hidden_states": INPUT, **_EXPERTS, "topk_weights": INPUT, "topk_ids": INPUT, "expert_map": INPUT}
    | _WIDE
    | {"slot_results": SCRATCH, "out": OUTPUT},
    per_token=("hidden_states", "topk_weights", "topk_ids", "out"),
    per_expert=tuple(_EXPERTS),
)
EXPERTS_PLAN = Kernel(
    "experts_plan",
    dict.fromkeys(("topk_ids", "topk_weights", "expert_map", "hidden_states"), INPUT)
    | dict.fromkeys(("ranks", "slot_rows", "ends", "counting", "slot_weights", "quantized", "token_scale"), OUTPUT),
    plans=True,
)
_LISTS = ("row_tokens", "block_experts", "slot_experts")
EXPERTS_LIST = Kernel(
    "experts_list",
    dict.fromkeys(("topk_ids", "expert_map", "hidden_states"), INPUT)
    | dict.fromkeys((*_LISTS, "slot_rows", "ends", "quantized", "token_scale"), OUTPUT),
    plans=True,
)
EXPERTS_SORTED = Kernel(
    "experts_sorted",
    {"hidden_states": INPUT, **_EXPERTS}
    | dict.fromkeys(("token_scale", "counting", "ranks", *_LISTS, "slot_rows", "ends", "slot_weights"), INPUT)
    | _WIDE
    | {"results": SCRATCH, "result_scales": SCRATCH, "out": OUTPUT},
    per_expert=tuple(_EXPERTS),
)
DECODE_LAYER = Kernel(
    "decode_layer",
    {"hidden_states": INPUT, "gate_weight": WEIGHT, **_ROUTER, **dict.fromkeys((*ROUTES, "expert_map"), INPUT)}
    | _EXPERTS
    | {f"shared_{name}": role for name, role in _LINEARS.items()}
    | {"shared_gate_weight": INPUT, "place_results": SCRATCH, "shared_result": SCRATCH, "out": OUTPUT},
)
_GROUPED_PLAN = ("ends", "order", "slot_ends", "shifts")
GROUPED_PLAN = Kernel(
    "grouped_plan",
    dict.fromkeys(("group_list", "row_index"), INPUT) | dict.fromkeys(_GROUPED_PLAN, OUTPUT),
    plans=True,
)
GROUPED_MATMUL = Kernel(
    "grouped_matmul_finalize_routing",
    {"x": INPUT, "w": WEIGHT}
    | dict.fromkeys(("scale", "bias", "offset", "token_scale", "logit", *_GROUPED_PLAN), INPUT)
    | dict.fromkeys(("shared_input", "out_from_shared"), INPUT)
    | {"first_rows": SCRATCH, "products": SCRATCH, "out": OUTPUT},
)
MASK_TO_MAP = Kernel("mask_to_map", {"mask": INPUT, "expert_map": OUTPUT}, plans=True)
EMPTY = Kernel("empty", {"x": INPUT, "out": OUTPUT, "dummy_value": INPUT})
