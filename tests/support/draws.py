"""Whole valid calls of each op, drawn by chance: sizes, types, layouts and every option. A seed names one call."""

import math
import random
from dataclasses import dataclass

import torch

import pypto_moe
from pypto_moe.tools.workloads.base import Draw

BF16, FP16, FP32, FP8 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn
FLOATS, INDICES = (BF16, FP16, FP32), (torch.int32, torch.int64)
# The limits in docs/api.md.
TOKENS, WIDTH, EXPERTS, GROUPS, SLOTS, MAP_ENTRIES, K_GROUPS = 65536, 16384, 1024, 128, 32, 2048, 64
# Any size may be at its limit, but not all at once: these bound a draw's time.
ELEMENTS, PRODUCTS = 1 << 21, 1 << 28


@dataclass
class Call:
    op: str
    arguments: dict
    nz: bool | tuple
    is_eager: bool

    def __str__(self):
        def shown(value):
            if not torch.is_tensor(value):
                return repr(value)
            return f"{str(value.dtype)[6:]}{list(value.shape)}{'' if value.is_contiguous() else ' strided'}"

        given = (f"{name}={shown(value)}" for name, value in self.arguments.items() if value is not None)
        return f"{self.op}({', '.join(given)}) with {'NZ' if self.nz else 'ND'} weights{', eagerly' * self.is_eager}"


class Dice(random.Random):
    def __init__(self, seed, has_mx):
        super().__init__(seed)
        self.has_mx = has_mx
        self.tensors = Draw(seed, values=True)

    def chance(self, odds=0.5):
        return self.random() < odds

    def maybe(self, value, odds=0.5):
        return value if self.chance(odds) else None

    def size(self, *limits):
        """From 1 to the least of the limits: tiny, at or beside a tile's edge, at the limit, or anything."""
        most = max(int(min(limits)), 1)
        power = 2 ** self.randint(2, max(most.bit_length() - 1, 2))
        options = (
            self.randint(1, 3),
            power + self.randint(-1, 1),
            32 * self.randint(1, max(power // 32, 1)),
            most - self.chance(0.2),
            round(math.exp(self.uniform(0, math.log(most)))),
        )
        return max(min(self.choices(options, weights=(20, 35, 15, 10, 20))[0], most), 1)

    def sizes(self, **limits):
        """Draws them in a random order. Each limit is a function of those drawn before it, the others counting as 1."""
        drawn = dict.fromkeys(limits, 1)
        for name in self.sample(list(limits), len(limits)):
            drawn[name] = self.size(*limits[name](**drawn))
        return drawn.values()

    def integers(self, low, high, *shape, dtype=torch.int64):
        return torch.randint(low, high, shape, generator=self.tensors.generator).to(dtype)

    def strided(self, tensor):
        """Now and then, the same values as a column slice of a wider matrix."""
        if self.chance(0.75):
            return tensor
        first, width = self.randint(0, 3), tensor.shape[1]
        wider = tensor.new_zeros(len(tensor), first + width + self.randint(0, 9))
        return wider[:, first : first + width].copy_(tensor)

    def activations(self, tokens, width, dtypes=(BF16, FP16)):
        return self.strided(self.tensors.normal(tokens, width, dtype=self.choice(dtypes)))

    def output(self, tokens, width, dtype):
        return self.maybe(torch.full((tokens, width), -7, dtype=dtype), 0.3)


def _gate_weight(dice, experts, hidden):
    return dice.tensors.normal(experts, hidden, spread=hidden**-0.5, dtype=dice.choice(FLOATS))


def _groups(dice, experts):
    """The options of groups, and how many experts they leave to choose from."""
    groups = dice.choice([count for count in range(1, GROUPS + 1) if experts % count == 0]) if dice.chance() else 1
    kept, members = dice.size(groups), experts // groups
    score = dice.choice([None, "max", "top2_sum"]) if members > 1 else "max"
    return {"num_expert_group": groups, "topk_group": kept, "group_score": score}, kept * members


def _routing(dice, tokens, experts, bias_name):
    groups, candidates = _groups(dice, experts)
    is_hashed = dice.chance(0.2)
    top_k = dice.size(candidates, SLOTS if is_hashed or dice.chance(0.8) else EXPERTS)
    arguments = groups | {
        "top_k": top_k,
        "renormalize": dice.chance(0.7),
        bias_name: dice.maybe(dice.tensors.normal(experts, spread=0.1, dtype=dice.choice([FP32, BF16]))),
        "scoring_func": dice.choice(["sigmoid", "softmax", "sqrtsoftplus"]),
        "routed_scaling_factor": dice.choice([1.0, 2.5]),
    }
    for name, dtype in (("topk_weights", FP32), ("topk_ids", torch.int32)):
        arguments[name] = dice.maybe(dice.strided(torch.full((tokens, top_k), -7, dtype=dtype)), 0.4)
    if is_hashed:
        vocabulary = dice.size(1 << 17)
        arguments["tid2eid"] = dice.integers(0, experts, vocabulary, top_k, dtype=dice.choice(INDICES))
        arguments["input_ids"] = dice.integers(0, vocabulary, tokens, dtype=dice.choice(INDICES))
    return arguments


def _gated_activation(dice):
    if dice.chance(0.45):
        return {}
    if dice.chance(0.4):
        return {
            "activation": "situ",
            "situ_beta": dice.choice([4.0, 0.5]),
            "situ_linear_beta": dice.choice([None, 25.0, 1.0]),
        }
    options = {"swiglu_limit": [None, 0.7, 10.0], "swiglu_alpha": [1.0, 1.702], "swiglu_beta": [0.0, 1.0]}
    return {name: dice.choice(values) for name, values in options.items()}


def _layers(dice, weight_dtype, stack, hidden, up_width, intermediate):
    """`w13`, `w2` and their scales."""
    arguments = {}
    for name, shape in (("w13", (*stack, hidden, up_width)), ("w2", (*stack, intermediate, hidden))):
        if weight_dtype.itemsize == 2:
            weight, scale = dice.tensors.float_weight(*shape, dtype=weight_dtype, transposed=dice.chance()), None
        else:
            weight, scale = dice.tensors.int8_weight(*shape, dtype=dice.choice(FLOATS))
        arguments |= {name: weight.to(weight_dtype), f"{name}_scale": scale}
    return arguments


def _mx_layers(dice, hidden, intermediate):
    arguments = {"mx_round_up": dice.chance()}
    for name, shape in (("w13", (hidden, 2 * intermediate)), ("w2", (intermediate, hidden))):
        weight, scale = dice.tensors.mx_weight(*shape, transposed=dice.chance())
        scale = scale.contiguous() if dice.chance(0.2) else scale
        arguments |= {name: weight, f"{name}_scale": scale.view(dice.choice([torch.uint8, torch.float8_e8m0fnu]))}
    return arguments


def _shared_expert(dice, x, intermediate):
    (tokens, hidden), weight_dtype = x.shape, dice.choice([torch.int8, x.dtype])
    gate = _gate_weight(dice, 1, hidden)
    is_mx = dice.has_mx and hidden % 64 == intermediate % 64 == 0 and dice.chance(0.9)
    return (
        (
            _mx_layers(dice, hidden, intermediate)
            if is_mx
            else _layers(dice, weight_dtype, (), hidden, 2 * intermediate, intermediate)
        )
        | _gated_activation(dice)
        | {"shared_gate_weight": dice.maybe(dice.choice([gate, gate[0]]), 0.3)}
        | {"ffn_res": dice.output(tokens, hidden, x.dtype)}
    )


def _dense_sizes(dice):
    """T, H, E and I."""
    tokens, hidden, experts, intermediate = dice.sizes(
        t=lambda t, h, e, i: (TOKENS, ELEMENTS / max(h, e, i), PRODUCTS / h / (e + 3 * i)),
        h=lambda t, h, e, i: (WIDTH, ELEMENTS / max(t, e, i), PRODUCTS / t / (e + 3 * i)),
        e=lambda t, h, e, i: (EXPERTS, ELEMENTS / max(t, h), PRODUCTS / t / h),
        i=lambda t, h, e, i: (WIDTH, ELEMENTS / max(t, h), PRODUCTS / t / h / 3),
    )
    if dice.has_mx and dice.chance():  # sizes that MXFP8 takes
        return min(tokens, 2100), hidden + -hidden % 64, experts, intermediate + -intermediate % 64
    return tokens, hidden, experts, intermediate


def gate(dice):
    tokens, hidden, experts, _ = _dense_sizes(dice)
    return {
        "hidden_states": dice.activations(tokens, hidden, FLOATS),
        "gate_weight": _gate_weight(dice, experts, hidden),
        "router_logits_out": dice.output(tokens, experts, FP32),
    }


def select_experts(dice):
    experts = dice.size(EXPERTS)
    tokens = dice.size(TOKENS, ELEMENTS / 8 / experts)
    logits = dice.activations(tokens, experts, (FP32, FP32, BF16, FP16))
    return {"router_logits": logits, **_routing(dice, tokens, experts, "e_score_correction_bias")}


def ffn_shared_expert_quant(dice):
    tokens, hidden, _, intermediate = _dense_sizes(dice)
    x = dice.activations(tokens, hidden)
    return {"hidden_states": x, **_shared_expert(dice, x, intermediate)}


def moe_fusion(dice):
    tokens, hidden, experts, intermediate = _dense_sizes(dice)
    x, no_expert = dice.activations(tokens, hidden), dict.fromkeys(("w13", "w13_scale", "w2", "w2_scale"))
    return {
        "hidden_states": x,
        "gate_weight": _gate_weight(dice, experts, hidden),
        **_routing(dice, tokens, experts, "e_score_bias"),
        **(_shared_expert(dice, x, intermediate) if dice.chance(0.75) else no_expert),
        "router_logits_out": dice.output(tokens, experts, FP32),
    }


def _expert_table(dice, local):
    """No table, a map or a mask, and the number of global ids."""
    if dice.chance(0.4):
        return {}, local
    known = max(dice.size(MAP_ENTRIES), local)
    places = torch.randperm(known, generator=dice.tensors.generator).int()
    if dice.chance():
        return {"expert_map": places.masked_fill(places >= local, -1)}, known
    return {"expert_mask": (places < local).int()}, known


def fused_experts(dice):
    tokens, hidden, local, intermediate, top_k = dice.sizes(
        t=lambda t, h, e, i, k: (2100, ELEMENTS / 2 / max(h, i) / k, PRODUCTS / 3 / h / i / k),
        h=lambda t, h, e, i, k: (WIDTH, ELEMENTS / 2 / max(t * k, e * max(i, 16)), PRODUCTS / 3 / t / i / k),
        e=lambda t, h, e, i, k: (EXPERTS, ELEMENTS / 2 / max(h, 16) / max(i, 16)),
        i=lambda t, h, e, i, k: (WIDTH, ELEMENTS / 2 / max(t * k, e * max(h, 16)), PRODUCTS / 3 / t / h / k),
        k=lambda t, h, e, i, k: (SLOTS, ELEMENTS / 2 / max(h, i) / t, PRODUCTS / 3 / t / h / i),
    )
    tokens = dice.size(tokens, 4) if dice.chance(0.2) else tokens  # these take a kernel of their own
    x, is_gated = dice.activations(tokens, hidden), dice.chance(0.8)
    weight_dtype = dice.choice([torch.int8, torch.int8, FP8, x.dtype])
    table, known = _expert_table(dice, local)
    ids = dice.integers(-dice.chance(), known, tokens, top_k)
    if table and dice.chance(0.7):  # or few slots would be local
        (entries,) = table.values()
        own = (entries >= (1 if "expert_mask" in table else 0)).nonzero()[:, 0]
        ids = torch.where(dice.integers(0, 3, tokens, top_k) > 0, own[dice.integers(0, local, tokens, top_k)], ids)
    arguments = {
        "hidden_states": x,
        **_layers(dice, weight_dtype, (local,), hidden, (1 + is_gated) * intermediate, intermediate),
        "topk_weights": dice.strided(dice.tensors.scale(tokens, top_k, around=1, dtype=dice.choice(FLOATS))),
        "topk_ids": dice.strided(ids.to(dice.choice(INDICES))),
        **table,
        **(_gated_activation(dice) if is_gated else {"activation": "gelu"}),
        "quantize_activations": dice.chance(0.75),
    }
    if arguments["quantize_activations"] and weight_dtype.itemsize == 1:
        for name, width in (("w13", hidden), ("w2", intermediate)):
            arguments[f"{name}_smooth_scale"] = dice.maybe(dice.tensors.scale(local, width, around=1), 0.3)
    return arguments


def moe_layer(dice, pattern):
    """A call that is one launch. By `pattern`, the tokens use "any", the "same" or all "different" experts."""
    tokens, hidden, experts, intermediate = dice.sizes(
        t=lambda t, h, e, i: (16,),
        h=lambda t, h, e, i: (WIDTH / 2, ELEMENTS / e / max(i, 16)),
        e=lambda t, h, e, i: (EXPERTS, ELEMENTS / max(h, 16) / max(i, 16)),
        i=lambda t, h, e, i: (WIDTH / 4, ELEMENTS / e / max(h, 16)),
    )
    x, experts = dice.activations(tokens, hidden), max(experts, tokens * (pattern == "different"))
    routing = _routing(dice, tokens, experts, "e_score_correction_bias")
    arguments = {name: value for name, value in routing.items() if name not in ("topk_weights", "topk_ids")}
    top_k = arguments["top_k"] = min(routing["top_k"], SLOTS, experts // tokens if pattern == "different" else SLOTS)
    if pattern == "same":
        x, arguments["top_k"] = x[:1].repeat(tokens, 1), 1 if dice.chance() else top_k
    if pattern == "different":
        order = torch.randperm(experts, generator=dice.tensors.generator)
        arguments |= {"tid2eid": order[: tokens * top_k].view(tokens, top_k), "input_ids": torch.arange(tokens)}
    elif "tid2eid" in arguments:
        arguments["tid2eid"] = arguments["tid2eid"][:, : arguments["top_k"]].contiguous()
        arguments["input_ids"] *= pattern != "same"
    is_gated, weight_dtype = dice.chance(0.85), dice.choice([torch.int8, torch.int8, x.dtype])
    arguments |= _layers(dice, weight_dtype, (experts,), hidden, (1 + is_gated) * intermediate, intermediate)
    arguments |= _gated_activation(dice) if is_gated else {"activation": "gelu"}
    for name, width in (("w13", hidden), ("w2", intermediate)) * (weight_dtype == torch.int8):
        arguments[f"{name}_smooth_scale"] = dice.maybe(dice.tensors.scale(experts, width, around=1), 0.15)
    if dice.chance(0.7):
        width = dice.size(WIDTH / 4, ELEMENTS / 4 / hidden)
        shared = _layers(dice, dice.choice([torch.int8, x.dtype]), (), hidden, (1 + is_gated) * width, width)
        arguments |= {f"shared_{name}": value for name, value in shared.items()}
        arguments["shared_gate_weight"] = dice.maybe(_gate_weight(dice, 1, hidden), 0.3)
    if dice.chance(0.2):
        arguments["expert_map"] = torch.randperm(experts, generator=dice.tensors.generator).int() - dice.randint(0, 1)
    gate_weight = _gate_weight(dice, experts, hidden)
    return arguments | {"hidden_states": x, "gate_weight": gate_weight.to(x.dtype) if dice.chance(0.4) else gate_weight}


def _grouped_weights(dice, experts, depth, width, is_int4):
    w, scale = dice.tensors.int8_weight(experts, depth, width, dtype=dice.choice(FLOATS))
    if not is_int4:
        return {"w": w, "scale": dice.maybe(scale, 0.8)}
    most = K_GROUPS if dice.chance(0.1) and width <= 256 else 4  # each group is compiled apart
    groups = dice.choice([count for count in range(1, most + 1) if depth % count == 0])
    scales = dice.tensors.scale(experts, groups, width, around=depth**-0.5 / 4)
    w, scale, bias = pypto_moe.pack_int4(w >> 4, scales)
    packed = w, scale, dice.maybe(bias, 0.7)
    packed = pypto_moe.repack_int4(*packed) if dice.chance() else packed
    return dict(zip(("w", "scale", "bias"), packed, strict=True)) | {"offset": dice.maybe(scales / 2)}


def grouped_matmul_finalize_routing(dice):
    rows, depth, width, experts = dice.sizes(
        m=lambda m, k, n, e: (TOKENS, ELEMENTS / 4 / max(k, n, 8), PRODUCTS / k / n),
        k=lambda m, k, n, e: (WIDTH, ELEMENTS / 4 / max(m, e * max(n, 16)), PRODUCTS / m / n),
        n=lambda m, k, n, e: (WIDTH, ELEMENTS / 4 / max(m, e * max(k, 16)), PRODUCTS / m / k),
        e=lambda m, k, n, e: (EXPERTS, ELEMENTS / 4 / max(k, 16) / max(n, 16)),
    )
    is_int4 = dice.chance(0.4)
    width = -(-width // 8) * 8 if is_int4 else width
    used = rows if dice.chance(0.7) else dice.randint(0, rows)
    counts = (dice.integers(0, experts**2, used) ** 0.5).long().bincount(minlength=experts)
    has_index, are_counts = dice.chance(0.8), dice.chance()
    out_rows = dice.size(TOKENS, ELEMENTS / 4 / max(width, 8)) if has_index and dice.chance(0.8) else rows
    arguments = {
        "x": dice.strided(dice.tensors.int8(rows, depth)),
        **_grouped_weights(dice, experts, depth, width, is_int4),
        "group_list": counts if are_counts else counts.cumsum(0),
        "group_list_type": int(are_counts),
        "pertoken_scale": dice.maybe(dice.tensors.scale(rows, around=1 / 74), 0.7),
        "logit": dice.maybe(dice.tensors.scale(rows, around=1), 0.7),
        "row_index": dice.integers(0, out_rows, rows, dtype=dice.choice(INDICES)) if has_index else None,
        "output_bs": 0 if out_rows == rows and dice.chance() else out_rows,
    }
    if dice.chance():
        shared_rows = dice.size(out_rows)
        arguments |= {
            "shared_input": dice.activations(shared_rows, width, FLOATS),
            "shared_input_offset": dice.randint(0, out_rows - shared_rows),
            "shared_input_weight": dice.choice([1.0, -0.25]),
        }
    return arguments


# The ops with the most options come twice.
OPS = (
    *(moe_fusion, select_experts, fused_experts, ffn_shared_expert_quant, gate),
    *(moe_fusion, select_experts, fused_experts, grouped_matmul_finalize_routing),
)


def _with_odd_strides(value):
    """An axis of size 1 may have any stride."""
    if not torch.is_tensor(value) or not value.is_contiguous():
        return value
    return value.as_strided(
        value.shape, [3 if size == 1 else step for size, step in zip(value.shape, value.stride(), strict=True)]
    )


def call_of(seed, has_mx=False):
    dice, op = Dice(seed, has_mx), OPS[seed % len(OPS)]
    arguments, nz = op(dice), dice.chance()
    nz = ("gate_weight", "w13", "w2", "w") if nz and seed % 2 else nz
    if dice.chance():
        arguments = {name: _with_odd_strides(value) for name, value in arguments.items()}
    return Call(op.__name__, arguments, nz, dice.chance(0.3))


def call_of_a_layer(seed):
    dice = Dice(seed, has_mx=False)
    arguments = moe_layer(dice, ("any", "same", "any", "different")[seed % 4])
    nz = ("gate_weight", "w13", "w2", "shared_w13", "shared_w2") * dice.chance()
    return Call("moe_layer", arguments, nz, is_eager=False)


def call_in_strips(seed):
    """A captured router of few tokens, with a gate of their type. `call_of` seldom draws one."""
    dice = Dice(seed, has_mx=False)
    tokens, experts = dice.size(32), 32 * dice.size(EXPERTS // 32) if dice.chance() else 16 * dice.randint(2, 24)
    x = dice.activations(tokens, dice.size(WIDTH, ELEMENTS / experts))
    arguments = {
        "hidden_states": x,
        "gate_weight": _gate_weight(dice, experts, x.shape[1]).to(x.dtype),
        **_routing(dice, tokens, experts, "e_score_bias"),
        **dict.fromkeys(("w13", "w13_scale", "w2", "w2_scale")),
        "router_logits_out": dice.output(tokens, experts, FP32),
    }
    return Call("moe_fusion", arguments, ("gate_weight",) * dice.chance(), is_eager=False)
