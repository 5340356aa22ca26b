"""`grouped_matmul_finalize_routing`, with the meaning of the torch_npu op of that name."""

from collections.abc import Iterator

import torch
from torch import Tensor

from pypto_moe.interfaces.ops import checks, strides
from pypto_moe.interfaces.ops.library import allow_in_graph, operator
from pypto_moe.interfaces.runtime import dispatch, targets, tilings
from pypto_moe.interfaces.runtime.launch import Launch
from pypto_moe.kernels.catalog import GROUPED_MATMUL, GROUPED_PLAN
from pypto_moe.kernels.sizes import SEARCHED_TOKENS, SORTED_ROWS, SUMMED_SLOTS, ceil_div, round_up
from pypto_moe.kernels.specs import W4A8, W8A8
from pypto_moe.kernels.tiling.problem import MAX_TOKENS, Operands, Problem

MAX_K_GROUPS = 64
COLUMNS_IN_ELEMENT = {torch.int8: 1, torch.int32: 8, torch.uint8: 2}  # of w: W8A8, A8W4, and A8W4 from `repack_int4`


def _check_values(group_list: Tensor, are_counts: bool, row_index: Tensor, out_rows: int) -> None:
    checks.values_within("group_list", group_list, 0, len(row_index))
    counts = group_list if are_counts else group_list.diff(prepend=group_list.new_zeros(1))
    if (counts < 0).any():
        raise ValueError(f"group_list must not decrease when it holds running totals, got {group_list.tolist()}")
    if (total := int(counts.sum())) > len(row_index):
        raise ValueError(f"group_list must add up to at most the {len(row_index)} rows of x, got {total}")
    checks.values_within("row_index", row_index[:total], 0, out_rows - 1)


def _column(name: str, vector: Tensor | None) -> Tensor | None:
    return None if vector is None else strides.activation(name, vector).unsqueeze(1)


def _at_least_one_row(tensor: Tensor) -> Tensor:
    return tensor if len(tensor) else tensor.new_zeros(1, *tensor.shape[1:])


def _plan(group_list: Tensor, are_counts: bool, row_index: Tensor, num_tokens: int) -> tuple[Launch, dict[str, Tensor]]:
    """The launch of `grouped_plan`, and its tables as the grouped matmul takes them."""
    groups = strides.words(strides.activation("group_list", group_list).unsqueeze(1))
    shape = ceil_div(len(row_index), SORTED_ROWS), round_up(num_tokens, SEARCHED_TOKENS)
    tables = {
        "ends": torch.empty_like(groups),
        "order": groups.new_empty(MAX_TOKENS // SORTED_ROWS + 1, SORTED_ROWS),
        "slot_ends": groups.new_empty(shape),
        "shifts": groups.new_empty(shape, dtype=torch.float32),
    }
    inputs = {
        "group_list": groups,
        "row_index": strides.words(strides.activation("row_index", row_index).unsqueeze(0)),
    }
    options = {"are_counts": are_counts, "words": row_index.element_size() // 4}
    return Launch(GROUPED_PLAN, inputs | tables, options), tables | {"order": tables["order"].view(1, -1)}


@operator("out")
def _grouped_matmul_finalize_routing(
    x: Tensor,
    w: Tensor,
    group_list: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    offset: Tensor | None,
    pertoken_scale: Tensor | None,
    shared_input: Tensor | None,
    logit: Tensor | None,
    row_index: Tensor | None,
    out: Tensor,
    shared_weight: float,
    shared_offset: int,
    are_counts: bool,
) -> Iterator[Launch]:
    (num_rows, depth), (out_rows, width), int4 = x.shape, out.shape, w.dtype != torch.int8
    if out_rows == 0:
        return
    if row_index is None:
        row_index = torch.arange(num_rows, dtype=torch.int32, device=x.device)
    problem = Problem(GROUPED_MATMUL.name, MAX_TOKENS, depth, 0, width, Operands(format=W4A8 if int4 else W8A8))
    choice = tilings.choose(targets.target_chip(x), problem)
    tiling = choice.tiling
    if dispatch.sees_values(x):
        _check_values(group_list, are_counts, row_index, out_rows)
    if num_rows == 0:  # PyPTO takes no empty tensor, and the output must still be written
        x, row_index, group_list, pertoken_scale, logit = (
            _at_least_one_row(x),
            _at_least_one_row(row_index),
            group_list * 0,
            None,
            None,
        )
    if shared_input is None or shared_input.numel() == 0:
        shared_input, shared_offset = None, 0

    channel_scale = strides.optional("scale", scale)
    tensors = {
        "x": strides.activation("x", x),
        "w": strides.reinterpreted(strides.dense("w", w), torch.int8) if int4 else strides.weight("w", w),
        "scale": channel_scale.flatten(0, 1).view(torch.float32) if int4 and channel_scale is not None else scale,
        "bias": strides.optional("bias", bias),
        "offset": None if offset is None else strides.dense("offset", offset).flatten(0, 1),
        "token_scale": _column("pertoken_scale", pertoken_scale),
        "logit": _column("logit", logit),
        "shared_input": None if shared_input is None else strides.activation("shared_input", shared_input),
        "out_from_shared": out[shared_offset:] if shared_offset else out,
        "first_rows": x.new_empty(
            SUMMED_SLOTS * round_up(MAX_TOKENS + tiling.tokens, SEARCHED_TOKENS), dtype=torch.int32
        ),
        "products": out.new_empty(x.shape[0] + 1, width),
        "out": out,
    }
    plan, tables = _plan(group_list, are_counts, row_index, out_rows + tiling.tokens)  # a block can start at any token
    yield plan
    shared_weight = 0.0 if shared_input is None else shared_weight
    options = {"int4": int4, "repacked": w.dtype == torch.uint8, "shared_weight": shared_weight}
    yield Launch(GROUPED_MATMUL, tensors | tables, options, choice)


def _check_weights(
    w: Tensor, scale: Tensor | None, bias: Tensor | None, offset: Tensor | None, depth: int, device: torch.device
) -> int:
    """Returns n."""
    num_experts, _, width = checks.tensor("w", w, tuple(COLUMNS_IN_ELEMENT), ("e", depth, "n"), device)
    checks.size("w", "experts", num_experts, checks.MAX_EXPERTS)
    width *= COLUMNS_IN_ELEMENT[w.dtype]
    checks.size("w", "output columns", width, checks.MAX_WIDTH)
    if w.dtype == torch.int8:
        if scale is not None:
            checks.tensor("scale", scale, checks.FLOAT, (num_experts, width), device)
        for name, value in (("bias", bias), ("offset", offset)):
            if value is not None:
                raise ValueError(f"{name} must be None with int8 weights, got a tensor")
        return width
    scale_dtypes = (torch.int64,) if w.dtype == torch.int32 else checks.FP32
    _, groups, _ = checks.tensor("scale", scale, scale_dtypes, (num_experts, "k groups", width), device)
    checks.size("scale", "k groups", groups, MAX_K_GROUPS)
    if depth % groups:
        raise ValueError(f"scale must have a number of k groups that divides k = {depth}, got {groups}")
    if bias is not None:
        checks.tensor("bias", bias, checks.FP32, (num_experts, width), device)
    if offset is not None:
        checks.tensor("offset", offset, checks.FP32, (num_experts, groups, width), device)
    return width


@checks.remembered
def _check_inputs(
    x: Tensor,
    w: Tensor,
    group_list: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    offset: Tensor | None,
    pertoken_scale: Tensor | None,
    shared_input: Tensor | None,
    logit: Tensor | None,
    row_index: Tensor | None,
    shared_input_weight: float,
    shared_input_offset: int,
    output_bs: int,
    group_list_type: int,
) -> tuple[tuple[int, int], tuple[float, int, bool]]:
    """Returns the output's shape, and the options as the operator takes them."""
    num_rows, depth = checks.token_matrix("x", x, checks.INT8, "k", checks.MAX_WIDTH)
    device = x.device
    width = _check_weights(w, scale, bias, offset, depth, device)
    checks.tensor("group_list", group_list, (torch.int64,), (w.shape[0],), device)
    are_counts = checks.integer("group_list_type", group_list_type, 0, 1) == 1
    for name, vector, dtypes in (
        ("pertoken_scale", pertoken_scale, checks.FP32),
        ("logit", logit, checks.FP32),
        ("row_index", row_index, (torch.int64, torch.int32)),
    ):
        if vector is not None:
            checks.tensor(name, vector, dtypes, (num_rows,), device)

    out_rows = checks.count("output_bs", output_bs, MAX_TOKENS)
    out_rows = out_rows if checks.is_true((out_rows > 0) | (num_rows == 0)) else num_rows
    shared_offset = checks.count("shared_input_offset", shared_input_offset, out_rows)
    shared_weight = checks.real("shared_input_weight", shared_input_weight)
    if shared_input is not None:
        shared_rows, _ = checks.tensor("shared_input", shared_input, checks.FLOAT, ("rows", width), device)
        checks.size("shared_input", f"rows at offset {shared_offset}", shared_rows, out_rows - shared_offset, least=0)
    return (out_rows, width), (shared_weight, shared_offset, are_counts)


@allow_in_graph
def grouped_matmul_finalize_routing(
    x: Tensor,
    w: Tensor,
    group_list: Tensor,
    *,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    offset: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    shared_input: Tensor | None = None,
    logit: Tensor | None = None,
    row_index: Tensor | None = None,
    shared_input_weight: float = 1.0,
    shared_input_offset: int = 0,
    output_bs: int = 0,
    group_list_type: int = 1,
) -> Tensor:
    """Multiply each row of `x` by its expert's weight, scale it, and add it to its row of the result.

    Args:
        x: int8 [m, k]: the rows, sorted by expert.
        w: the weights of e experts. int8 [e, k, n], ND or NZ. For A8W4, either ND int32 [e, k, n / 8]
            of signed nibbles, the lowest first, or the uint8 [e, k, n / 2] that `repack_int4` gives.
        group_list: int64 [e]: how many rows each expert has. The total may be below m.
        scale: fp32, bf16 or fp16 [e, n], or None: the scale of each column of `w`. A8W4 needs int64
            [e, k-groups, n] with fp32 bits in the low half, or fp32 of that shape with a repacked `w`.
        bias: fp32 [e, n] or None, for A8W4 only: added to `(x - 8) @ w * scale`, or to `x @ w * scale`
            with a repacked `w`.
        offset: fp32 [e, k-groups, n] or None, for A8W4 only: multiplied by the sum of `x` over each
            k-group, and added.
        pertoken_scale: fp32 [m], or None: the scale of each row of `x`.
        shared_input: fp32, bf16 or fp16 [rows, n], or None: a shared expert's result, which is added last.
        logit: fp32 [m], or None: the routing weight of each row of `x`.
        row_index: int64 or int32 [m]: the row of the result that each row of `x` is added to. None keeps
            each row in its place.
        shared_input_weight: float: multiplies `shared_input`.
        shared_input_offset: int: the row of the result at which `shared_input` starts.
        output_bs: int: how many rows the result has. 0 means m.
        group_list_type: 1 if `group_list` holds counts, and 0 if it holds their running totals.

    Returns:
        The sums, fp32 [output_bs, n].
    """
    tensors = x, w, group_list, scale, bias, offset, pertoken_scale, shared_input, logit, row_index
    out_shape, options = _check_inputs(*tensors, shared_input_weight, shared_input_offset, output_bs, group_list_type)
    out = x.new_empty(*out_shape, dtype=torch.float32)
    return _grouped_matmul_finalize_routing(*tensors, out, *options, False)[0]
