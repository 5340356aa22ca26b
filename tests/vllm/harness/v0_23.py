"""What the harness needs to know of vllm-ascend 0.23.0."""

import os

import vllm_ascend.ops  # noqa: F401  its modules import each other, and only this order works
from vllm.model_executor.model_loader import get_model
from vllm_ascend import ascend_config, ascend_forward_context, utils
from vllm_ascend.ops.fused_moe import fused_moe_0_23_0, moe_comm_method, moe_mlp, token_dispatcher
from vllm_ascend.quantization.methods import w4a8, w8a8_dynamic

from harness import npu, placement
from harness.host import HostTorch

npu.module("vllm_ascend.worker.model_runner_v1", NPUModelRunner=None)  # see server.Runner
for module in (fused_moe_0_23_0, moe_comm_method, token_dispatcher, w4a8, w8a8_dynamic):
    module.torch = HostTorch()
moe_mlp.enable_custom_op = lambda: True  # those of `leaf_ops`

DEEPSEEK_V4 = "vllm_ascend.models.deepseek_v4"
balance = placement.balance


def reset(chip):
    """Forget what the last server left in the modules."""
    utils._ascend_device_type = utils.AscendDeviceType[chip]
    utils.clear_enable_sp()
    os.environ.pop("DYNAMIC_EPLB", None)
    fused_moe_0_23_0.AscendFusedMoE.moe_counter = -1


def prepare_runner():
    utils.set_weight_prefetch_method(ascend_config.get_ascend_config().weight_prefetch_config)


def load_model(config):
    return get_model(vllm_config=config)


def context_parallel_batch(x, most):
    """A rank's rows, and what its batch is told of the other ranks'. Here the layer pads them to the same count."""
    return x, {"max_tokens_across_pcp": most}


def batch(config, tokens, tokens_across_dp, real_tokens, input_ids, **context):
    return ascend_forward_context.set_ascend_forward_context(
        None,
        config,
        tokens,
        tokens_across_dp,
        num_actual_tokens=real_tokens,
        input_ids=input_ids,
        eplb_heat_collection_status=True,
        **context,
    )


def blocks_take_a_share():
    """Whether a block is handed this rank's share of a batch."""
    return utils.enable_sp()


def expert_load(block):
    return block.experts.moe_load
