"""`grouped_matmul_finalize_routing`, with the meaning of the torch_npu op of that name."""

import functools

import torch
from torch import Tensor

from pypto_moe.interfaces import checks, memory, tilings
from pypto_moe.interfaces.library import allow_in_graph, operator
from pypto_moe.interfaces.ops import common
from pypto_moe.interfaces.runtime import dispatch
from pypto_moe.interfaces.runtime.cpu import host
from pypto_moe.interfaces.runtime.launch import Launch
from pypto_moe.kernels.config import Grouped, GroupedTiling
from pypto_moe.kernels.tiling.problem import MAX_TOKENS, Problem

OP = "grouped_matmul_finalize_routing"
MAX_K_GROUPS = 64

_cached_grouped = functools.lru_cache(maxsize=64)(Grouped)


def _check_values(group_list: Tensor, are_counts: bool, row_index: Tensor, out_rows: int) -> Tensor:
    """Returns the size of each group."""
    common.require_values_within("group_list", group_list, 0, len(row_index))
    counts = group_list if are_counts else group_list.diff(prepend=group_list.new_zeros(1))
    if (counts < 0).any():
        raise ValueError(f"group_list must not decrease when it holds running totals, got {group_list.tolist()}")
    if (total := int(counts.sum())) > len(row_index):
        raise ValueError(f"group_list must add up to at most the {len(row_index)} rows of x, got {total}")
    common.require_values_within("row_index", row_index[:total], 0, out_rows - 1)
    return counts


def _require_memory(counts: Tensor, w: Tensor, k_groups: int, rows: int, out: Tensor, tiling: GroupedTiling) -> None:
    """For each loop trip, the interpreter keeps copies of every tensor that the trip touches."""
    width, products = out.shape[1], 4 * rows * out.shape[1]
    unpacking = k_groups and 80 * w[0].nbytes + 60 * k_groups * tiling.block * width
    multiplying = (counts / tiling.block).ceil().sum().item() * (4.5 * w.nbytes + 4 * products + unpacking)
    trips = (len(out) // tiling.tokens + 2) * (rows // tiling.chunk + 1)
    host.require_memory(OP, multiplying + trips * (2 * products + 3 * out.nbytes + 24 * tiling.tokens * width))


def _words(name: str, vector: Tensor) -> Tensor:
    """An integer vector as int32 rows, the low word first. The control CPU reads only int32."""
    return memory.activation(name, vector)[:, None].view(torch.int32)


def _column(name: str, vector: Tensor | None, like: Tensor) -> Tensor:
    return dispatch.placeholder(like.device) if vector is None else memory.activation(name, vector)[:, None]


def _at_least_one_row(tensor: Tensor) -> Tensor:
    return tensor if len(tensor) else tensor.new_zeros(1, *tensor.shape[1:])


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
) -> None:
    (num_rows, depth), (out_rows, width), int4 = x.shape, out.shape, w.dtype == torch.int32
    if out_rows == 0:
        return
    if row_index is None:
        row_index = torch.arange(num_rows, dtype=torch.int32, device=x.device)
    problem = Problem(OP, MAX_TOKENS, depth, 0, width, "int4" if int4 else "int8")
    tiling = tilings.choose(dispatch.target_soc(x), problem).tiling
    if dispatch.runs_on_cpu(x):
        counts = _check_values(group_list, are_counts, row_index, out_rows)
    if dispatch.interprets(x):
        _require_memory(counts, w, scale.shape[1] if int4 and scale is not None else 0, num_rows, out, tiling)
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

    absent = dispatch.placeholder(x.device)
    channel_scale = common.optional_matrix("scale", scale, x)
    tensors = (
        memory.activation("x", x),
        memory.dense("w", w).view(torch.int8) if int4 else memory.weight("w", w),
        _words("group_list", group_list),
        channel_scale.flatten(0, 1).view(torch.float32) if int4 else channel_scale,
        common.optional_matrix("bias", bias, x),
        absent if offset is None else memory.dense("offset", offset).flatten(0, 1),
        _column("pertoken_scale", pertoken_scale, x),
        _column("logit", logit, x),
        _words("row_index", row_index),
        absent if shared_input is None else memory.activation("shared_input", shared_input),
        out[shared_offset:] if shared_offset else out,
        dispatch.counting(x.device),
        out.new_empty(x.shape[0] + 1, width),
        out,
    )
    if are_counts:
        tensors = *tensors[:2], common.running_totals(tensors[2], mask_to_map=False), *tensors[3:]
    grouped = _cached_grouped(
        int4,
        has_scale=scale is not None,
        has_bias=bias is not None,
        has_offset=offset is not None,
        has_token_scale=pertoken_scale is not None,
        has_logit=logit is not None,
        shared_weight=None if shared_input is None else shared_weight,
    )
    dispatch.run(Launch(OP, tensors, (13,), (grouped, tiling), problem, () if int4 else (1,), scratch=(12,)))


def _check_weights(
    w: Tensor, scale: Tensor | None, bias: Tensor | None, offset: Tensor | None, depth: int, device: torch.device
) -> int:
    """Returns n."""
    num_experts, _, width = checks.tensor("w", w, (torch.int8, torch.int32), ("e", depth, "n"), device)
    checks.size("w", "experts", num_experts, checks.MAX_EXPERTS)
    width *= 8 if w.dtype == torch.int32 else 1
    checks.size("w", "output columns", width, checks.MAX_WIDTH)
    if w.dtype == torch.int8:
        if scale is not None:
            checks.tensor("scale", scale, checks.FLOAT, (num_experts, width), device)
        for name, value in (("bias", bias), ("offset", offset)):
            if value is not None:
                raise ValueError(f"{name} must be None with int8 weights, got a tensor")
        return width
    _, groups, _ = checks.tensor("scale", scale, (torch.int64,), (num_experts, "k groups", width), device)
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

    out_rows = checks.count("output_bs", output_bs, MAX_TOKENS) or num_rows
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
    """For row r of expert e, add `logit[r] * pertoken_scale[r] * scale[e] * (x[r] @ w[e])` to `out[row_index[r]]`.

    Then add `shared_input_weight * shared_input` from row `shared_input_offset`. Returns fp32 [output_bs, n].
    """
    tensors = x, w, group_list, scale, bias, offset, pertoken_scale, shared_input, logit, row_index
    out_shape, options = _check_inputs(*tensors, shared_input_weight, shared_input_offset, output_bs, group_list_type)
    out = x.new_empty(*out_shape, dtype=torch.float32)
    _grouped_matmul_finalize_routing(*tensors, out, *options)
    return out
