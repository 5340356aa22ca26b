"""`from_transformers` on every MoE block of transformers: it computes the same, or refuses with the reason."""

import copy
import re
from pathlib import Path

import pytest
import torch

from pypto_moe import MoELayer
from pypto_moe.interfaces.model.comparison import row_error
from support import hf_blocks
from support.cases import assert_identical

DOCS = Path(__file__).parents[3] / "docs" / "layer.md"


def block_of(family, **changes):
    return hf_blocks.build(hf_blocks.named(family), **changes)


def assert_computes(layer, block):
    """On tokens of ordinary size, and on some that reach a SwiGLU limit."""
    x = (torch.randn(2, 6, 64) * torch.tensor([1, 6]).view(2, 1, 1)).bfloat16()
    ids = {"input_ids": torch.randint(50, (2, 6))} if hasattr(block, "is_hash") else {}
    results = [
        result if isinstance(result, tuple) else (result,) for result in (layer(x, **ids), block(x.float(), **ids))
    ]
    for actual, expected in zip(*results, strict=True):
        assert actual.shape == expected.shape
        assert row_error(actual.reshape(12, -1), expected.reshape(12, -1)) < 0.02


def documented(heading):
    section = DOCS.read_text("utf-8").split(f"### {heading}\n")[1].split("\n#")[0]
    return set(re.findall(r"`(\w+)`", section))


def walk():
    works, refused = set(), set()
    for name in hf_blocks.names():
        block, family = hf_blocks.build(name), name.split(".")[0]
        try:
            layer = MoELayer.from_transformers(block, None)
        except (TypeError, ValueError) as error:
            assert re.search("which pypto-moe does not compute|must be the MoE block", str(error)), name
            refused.add(family)
        else:
            print(name)  # for a failure's report
            assert_computes(layer, block)
            works.add(family)
    return works, refused


@pytest.mark.usefixtures("ops_in_torch")
def test_every_block_is_right_or_refused_as_the_docs_list_it():
    works, refused = walk()
    assert (sorted(works), sorted(refused)) == (
        sorted(documented("Blocks that work")),
        sorted(documented("Refused blocks")),
    )


@pytest.mark.sweep
def test_every_block_on_the_kernels():
    assert walk()[0] == documented("Blocks that work")


@pytest.mark.usefixtures("ops_in_torch")
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("deepseek_v3", {"scoring_func": "softmax", "swiglu_limit": 1.0, "topk_method": "greedy"}),  # all ignored
        (
            "deepseek_v2",
            {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2, "num_experts_per_tok": 4},
        ),
        ("deepseek_v2", {"topk_method": "greedy", "n_group": 4, "topk_group": 1, "norm_topk_prob": True}),
        ("deepseek_v4", {"layer_idx": 0}),
        ("deepseek_v4", {"scoring_func": "sigmoid"}),
        ("mistral_large4", {"n_group": 4, "topk_group": 1, "routed_scaling_factor": 1.3}),
        ("cohere2_moe", {"expert_selection_fn": "sigmoid"}),
        ("lfm2_moe", {"use_expert_bias": False}),
        ("glm4_moe", {"num_experts_per_tok": 1}),
        ("glm4_moe", {"num_experts_per_tok": 16}),
        ("glm4_moe", {"n_shared_experts": 0}),
    ],
    ids=str,
)
def test_other_configs(family, changes):
    block = block_of(family, **changes)
    assert_computes(MoELayer.from_transformers(block, None), block)


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("laguna", {"moe_router_logit_softcapping": 30.0}, "a cap or a scale on its router logits|its own way"),
        (
            "cohere2_moe",
            {"num_shared_experts": 1, "shared_expert_combination_strategy": "average"},
            "or add up experts",
        ),
        ("step3p7", {"swiglu_limits": [3.0] * 99}, "other than SwiGLU with a limit on its inputs"),
        ("step3p7", {"swiglu_limits_shared": [3.0] * 99}, "other than SwiGLU or SiTU in its shared expert"),
        ("deepseek_v4", {"mlp_bias": True}, "shared_experts.gate_proj.bias"),
        ("axk1", {}, "post_mlp_layernorm.weight"),
    ],
)
def test_refusals_give_the_reason(family, changes, reason):
    with pytest.raises(ValueError, match=reason):
        MoELayer.from_transformers(block_of(family, **changes))


@pytest.mark.parametrize("change", [lambda out: 1.01 * out, lambda out: out.clamp(-500, 500)], ids=["1%", "far limit"])
def test_a_change_in_the_code_is_seen_whatever_the_weights(change):
    block = block_of("glm4_moe").bfloat16()
    block.register_forward_hook(lambda _, __, out: change(out))
    for tensor in block.state_dict().values():
        tensor.zero_()
    with pytest.raises(ValueError, match="off in its worst token"):
        MoELayer.from_transformers(block)


def test_an_excluded_group_that_can_still_win_is_refused():
    """This router gives excluded experts a score of 0, which beats scores with a low enough bias."""
    block = block_of("axk2", n_group=4, topk_group=2)
    assert MoELayer.from_transformers(block).config.routing.groups == 4
    block.gate.e_score_correction_bias -= 1
    with pytest.raises(ValueError, match="its own way to choose"):
        MoELayer.from_transformers(block)


@pytest.mark.usefixtures("ops_in_torch")
def test_a_bias_that_turns_an_expert_off():
    block = block_of("glm4_moe")
    block.gate.e_score_correction_bias[3] = -1e9
    assert_computes(MoELayer.from_transformers(block, None), block)


@pytest.mark.usefixtures("ops_in_torch")
def test_a_module_for_each_expert():
    class Experts(torch.nn.ModuleList):
        def forward(self, x, ids, weights):
            each = torch.stack([expert(x) for expert in self], dim=1)
            return (each.take_along_dim(ids[..., None], dim=1) * weights[..., None]).sum(1)

    block = block_of("glm4_moe")
    block.experts = Experts(type(block.shared_experts)(block.config, 32) for _ in range(16)).bfloat16().float()
    assert_computes(MoELayer.from_transformers(block, None), block)


def test_the_block_and_the_random_state_are_left_as_they_were():
    block = block_of("mixtral", router_jitter_noise=0.5).train()
    block.experts.config._experts_implementation = "grouped_mm"
    before, random_state = copy.deepcopy(block.state_dict()), torch.get_rng_state()
    MoELayer.from_transformers(block)
    assert_identical((*block.state_dict().values(), torch.get_rng_state()), (*before.values(), random_state))
    assert block.training and block.experts.config._experts_implementation == "grouped_mm"
    assert not block.gate._forward_hooks
