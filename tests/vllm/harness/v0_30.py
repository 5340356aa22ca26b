"""What the harness needs to know of vllm-ascend 0.30.0rc2, with its first model runner."""

import contextlib

from vllm.config import set_current_vllm_config

from harness.placement import balance
from harness.v0_35 import DEEPSEEK_V4, blocks_take_a_share, load_model, prepare_runner, reset
from harness.v0_35 import ascend_forward_context as contexts

__all__ = ["DEEPSEEK_V4", "balance", "blocks_take_a_share", "load_model", "prepare_runner", "reset"]


@contextlib.contextmanager
def batch(config, tokens, tokens_across_dp, real_tokens, input_ids, **context):
    context |= {"num_actual_tokens": real_tokens, "eplb_heat_collection_status": True}
    with (
        set_current_vllm_config(config),
        contexts.set_ascend_forward_context(None, config, tokens, tokens_across_dp, **context),
    ):
        yield


def expert_load(block):
    return block.experts.routed_experts.moe_load
