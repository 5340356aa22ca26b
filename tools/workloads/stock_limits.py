"""The sizes that torch_npu's ops take, as the manual in its wheel states them.

A call is judged by these before it is made, so an error from a stock op is always a fault.
"""

from pypto_moe.kernels.sizes import round_up


def why_no_top_k(experts: int, groups: int) -> str | None:
    """vLLM-Ascend's own top-k kernel needs the same."""
    size = experts // groups
    if size > 2 and round_up(size, 32) * groups <= 2048:
        return None
    return f"torch_npu has no top-k for {groups} groups of {size} experts"


def has_fused_swiglu(intermediate: int) -> bool:
    """Whether one op can dequantise, activate and quantise again."""
    return intermediate % 64 == 0 and intermediate <= 10496


def why_no_grouped_matmul(experts: int, depth: int, width: int, shared_rows: int, is_int4: bool) -> str | None:
    fits = (depth, width) == (2048, 7168) if is_int4 else depth % 16 == 0 and width % 32 == 0 and width >= 256
    if fits and experts <= 256 and shared_rows <= 2048:
        return None
    return (
        f"torch_npu has no grouped matmul for e = {experts}, k = {depth}, n = {width} "
        f"and {shared_rows} shared rows with {'int4' if is_int4 else 'int8'} weights"
    )
