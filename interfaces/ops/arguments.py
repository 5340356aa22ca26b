"""What `help` says of the arguments that several ops share."""

import inspect
import textwrap
from collections.abc import Callable

from pypto_moe.kernels.specs import Function

HELP_WIDTH = 100

ROUTER = {
    "hidden_states": "bf16 or fp16 [T, H]: T tokens of hidden size H.",
    "gate_weight": """fp32, bf16 or fp16 [E, H]: the router's weight, for E experts. The product is accumulated and kept
        in fp32. The weight may be NZ if it has the 16-bit type of `hidden_states`.""",
    "router_logits_out": "fp32 [T, E]: a buffer for the logits, or None.",
    "top_k": "int: K, the number of experts that each token goes to.",
    "renormalize": "bool: whether each token's K weights are divided by their sum.",
    "topk_group": "int: how many of the best groups a token's experts may come from. None if there are no groups.",
    "num_expert_group": "int that divides E: how many groups the experts form. None if there are no groups.",
    "e_score_correction_bias": """fp32 or bf16 [E], or None: added to the scores to rank the experts. It is no part of
        their weights.""",
    "topk_weights": "fp32 [T, K]: a buffer for the weights, or None. It may be a column slice of a wider buffer.",
    "topk_ids": "int32 [T, K]: a buffer for the ids, or None. It may be a column slice of a wider buffer.",
    "scoring_func": '"sigmoid", "softmax" or "sqrtsoftplus": what turns the logits into scores.',
    "group_score": """"top2_sum" ranks a group by the sum of its two best experts, and "max" by its best. None means
        "top2_sum" with a bias, and "max" without.""",
    "routed_scaling_factor": "float: multiplies the weights, after `renormalize`.",
    "tid2eid": """int32 or int64 [vocabulary, K], or None: for hash routing, the experts of each token id. The ids are
        then `tid2eid[input_ids]`, in the table's order, and the bias and the groups play no part.""",
    "input_ids": "int32 or int64 [T]: the token ids, given with `tid2eid`. Otherwise None.",
}

ACTIVATION = {
    "activation": """"swiglu", "situ" or "gelu": what comes between an expert's two matmuls. The first two combine g,
        the first half of the first matmul's columns, with u, the second half. "gelu" has no gate, so that matmul's
        weight and scale are I wide, not 2I.""",
    "swiglu_limit": 'positive float or None, for "swiglu": caps g, and clamps u to plus or minus this value.',
    "swiglu_alpha": 'float, for "swiglu": multiplies g inside the sigmoid.',
    "swiglu_beta": 'float, for "swiglu": is added to u.',
    "situ_beta": 'positive float, for "situ": the bound b in b * tanh(g / b).',
    "situ_linear_beta": 'positive float, for "situ": the bound l in l * tanh(u / l). None leaves u as it is.',
}

SHARED_EXPERT = {
    "w13": """[H, 2I], where I is the intermediate size on this rank: the shared expert's gate and up projections, the
        gate's columns first. int8 (W8A8), float8_e4m3fn (MXFP8), or the type of `hidden_states`; ND or NZ. Unless it is
        int8, it may be the `.mT` of a contiguous [2I, H].""",
    "w13_scale": """fp32, bf16 or fp16 [2I] with int8 weights: the scale of each column. None with 16-bit weights. With
        MXFP8, uint8 or float8_e8m0fnu [H / 64, 2I, 2]: the exponent of each block. That may be a contiguous
        [2I, H / 64, 2] with its first two axes swapped.""",
    "w2": "[I, H]: the shared expert's down projection. It has the type of the up projection, and any of its layouts.",
    "w2_scale": "[H], or [I / 64, H, 2] with MXFP8: the down projection's scale, in the same types and layouts.",
    "shared_gate_weight": """fp32, bf16 or fp16 [1, H] or [H], or None: the shared expert's result for a token x is
        multiplied by sigmoid(x . weight).""",
    "mx_round_up": """bool, for an MXFP8 shared expert: True gives each block of activations the smallest scale at which
        nothing saturates, as in MiniMax-M3.""",
    "ffn_res": "[T, H] in the type of `hidden_states`: a buffer for the shared expert's result, or None.",
}

# Where an op has routed experts, `w13`, `w2` and their scales are theirs.
ROUTED_EXPERTS = {
    "w13": """[local E, H, 2I], where I is the intermediate size on this rank: the gate and up projections of this
        rank's routed experts, the gate's columns first. int8, float8_e4m3fn, or the type of `hidden_states`. It may be
        NZ, unless it is fp8, or int8 with 16-bit activations. A 16-bit weight may be the `.mT` of a contiguous
        [local E, 2I, H].""",
    "w2": "[local E, I, H]: the routed experts' down projections, in the type of `w13` and any of its layouts.",
    "w13_scale": "fp32, bf16 or fp16 [local E, 2I]: the scale of each column of `w13`. None with 16-bit weights.",
    "w2_scale": "fp32, bf16 or fp16 [local E, H]: the scale of each column of `w2`. None with 16-bit weights.",
    "w13_smooth_scale": "fp32 [local E, H], or None: multiplies an expert's input before it is quantised.",
    "w2_smooth_scale": "fp32 [local E, I], or None: multiplies the input of `w2` before it is quantised.",
    "expert_map": "int32 [E], or None: for each global expert id, its index in `w13` and `w2`, or -1 if it is remote.",
    "expert_mask": """int32 [E], or None: 1 for each global expert id that is local, and 0 otherwise. Give at most one
        of `expert_map` and `expert_mask`.""",
    "quantize_activations": "bool: False keeps the routed experts' activations in 16 bits with 8-bit weights.",
}

# As `moe_layer` names the shared expert's tensors.
PREFIXED_SHARED_EXPERT = {f"shared_{name}": SHARED_EXPERT[name] for name in ("w13", "w13_scale", "w2", "w2_scale")}


def documented(**own: str) -> Callable[[Function], Function]:
    """Put an "Args:" section before the "Returns:" of an op's docstring, with an entry for each of its parameters.

    `own` describes the arguments that only this op has, or that mean something else here. The op is not wrapped.
    """
    descriptions = ROUTER | ACTIVATION | SHARED_EXPERT | own

    def entry(name: str) -> str:
        text = " ".join([f"{name}:", *descriptions[name].split()])
        return textwrap.fill(text, HELP_WIDTH, initial_indent=" " * 4, subsequent_indent=" " * 8)

    def document(op: Function) -> Function:
        if op.__doc__:  # `python -OO` drops docstrings
            summary, returns = inspect.cleandoc(op.__doc__).split("Returns:\n")
            entries = "\n".join(map(entry, inspect.signature(op).parameters))
            op.__doc__ = f"{summary}Args:\n{entries}\n\nReturns:\n{returns}"
        return op

    return document
