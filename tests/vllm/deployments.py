"""The deployments that are tested on each release. Run this file for their table in docs/serving.md."""

from typing import NamedTuple

TP = {"tensor_parallel_size": 2}
EP = {"enable_expert_parallel": True}
DP = {"data_parallel_size": 2, **EP}
A3 = {"chip": "A3", "max_num_seqs": 16}  # MC2 takes batches of up to max_num_seqs tokens, and all-to-all the larger

ALL, LOGITS, ROUTER = ("gate", "top-k", "shared expert"), ("gate", "shared expert"), ("gate", "top-k")


class Deployment(NamedTuple):
    description: str
    arguments: dict  # of `serve`
    fused: tuple[str, ...]  # the steps in our one launch
    stock_op: str  # one that must still run, and that shows the deployment to be what it says
    family: str = "glm4_moe"
    formats: tuple[str, ...] = ()  # of the routed and the shared experts


DEPLOYMENTS = {
    "tp": Deployment("Tensor parallelism", TP, ALL, "npu_moe_token_unpermute"),
    "tp_ep": Deployment("Tensor and expert parallelism, by all-gather", TP | EP, ALL, "npu_moe_token_unpermute"),
    "dp_allgather": Deployment("Data and expert parallelism, by all-gather", DP, ALL, "npu_moe_token_unpermute"),
    "mc2": Deployment("The same, by MC2", DP | A3, ALL, "npu_moe_distribute_dispatch_v2"),
    "all_to_all": Deployment("The same, by all-to-all", DP | {"chip": "A3"}, ALL, "npu_moe_token_permute"),
    "fused_mc2": Deployment(
        "The same, with `enable_fused_mc2`",
        DP | A3 | {"ascend": {"enable_fused_mc2": 1}},
        ALL,
        "dispatch_ffn_combine",
    ),
    "sequence_parallel": Deployment(
        "FlashComm, with `enable_shared_expert_dp`",
        DP | TP | {"ascend": {"enable_flashcomm1": True, "enable_shared_expert_dp": True}},
        ALL,
        "npu_moe_token_unpermute",
        "deepseek_v3",
    ),
    "flashcomm": Deployment(
        "FlashComm, without it",
        DP | TP | {"ascend": {"enable_flashcomm1": True}},
        ALL,
        "npu_moe_token_unpermute",
        "deepseek_v3",
    ),
    "shared_expert_dp": Deployment(
        "`enable_shared_expert_dp` alone, by MC2",
        DP | TP | A3 | {"ascend": {"enable_shared_expert_dp": True}},
        ALL,
        "npu_moe_distribute_dispatch_v2",
    ),
    "pcp": Deployment(
        "Prefill context parallelism",
        {"prefill_context_parallel_size": 2, **EP},
        ALL,
        "npu_moe_token_unpermute",
        "deepseek_v3",
    ),
    "eplb": Deployment(
        "Dynamic expert balancing, by MC2",
        DP | A3 | {"balances": True},
        ALL,
        "grouped_matmul_swiglu_quant_weight_nz_tensor_list",
    ),
    "overlap": Deployment(
        "`multistream_overlap_shared_expert`, with tensor parallelism",
        TP | {"ascend": {"multistream_overlap_shared_expert": True}},
        ROUTER,
        "npu_quant_matmul",
    ),
    "overlap_mc2": Deployment(
        "The same, with data and expert parallelism",
        DP | A3 | {"ascend": {"multistream_overlap_shared_expert": True}},
        ROUTER,
        "npu_moe_distribute_dispatch_v2",
    ),
    "w4a8_experts": Deployment(
        "W4A8 routed experts, with data and expert parallelism",
        DP,
        ALL,
        "grouped_matmul_swiglu_quant_v2",
        formats=("W4A8_DYNAMIC",),
    ),
    "float_shared": Deployment(
        "W8A8 routed experts and a bf16 shared one, as in ModelSlim's GLM-4.7 recipe, with tensor parallelism",
        TP,
        ALL,
        "grouped_matmul_swiglu_quant_weight_nz",
        formats=("W8A8_DYNAMIC", "FLOAT"),
    ),
    "bf16_model": Deployment(
        "No quantisation, with tensor and expert parallelism", TP | EP, ALL, "npu_swiglu", formats=("FLOAT", "FLOAT")
    ),
}


def names(release):
    """0.30's first model runner has no context parallelism."""
    return [name for name in DEPLOYMENTS if not (name == "pcp" and release.startswith("0.30"))]


def table():
    rows = (f"| `{name}` | {row.description} | {', '.join(row.fused)} |" for name, row in DEPLOYMENTS.items())
    return "\n".join(["| Test | Deployment | In one launch of `moe_fusion` |", "|---|---|---|", *rows])


if __name__ == "__main__":
    print(table())
