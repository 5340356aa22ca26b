"""What the harness needs to know of vllm-ascend 0.30.0rc2, with its first model runner."""

import contextlib

from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import get_model

from harness import v0_35
from harness.placement import balance, placed
from harness.v0_35 import DEEPSEEK_V4, blocks_take_a_share, prepare_runner
from harness.v0_35 import ascend_forward_context as contexts

__all__ = ["DEEPSEEK_V4", "balance", "blocks_take_a_share", "prepare_runner"]


def reset(chip):
    from vllm_ascend.ops.fused_moe.routed_experts import AscendRoutedExperts  # only after v0_35's imports

    v0_35.reset(chip)
    AscendRoutedExperts.moe_counter = -1


def load_model(config):
    """This release's loader ignores the file with the experts' places, so it is told of them."""
    with placed() if "eplb_config" in config.additional_config else contextlib.nullcontext():
        return get_model(vllm_config=config)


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
