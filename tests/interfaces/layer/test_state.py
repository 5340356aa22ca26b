"""`load_state_dict` keeps every value of a state, or else leaves the layer as it was."""

import copy
import functools

import pytest
import torch

from pypto_moe import MoELayer
from support import hf_blocks
from support.cases import assert_identical

pytestmark = pytest.mark.quick

INT8, BF16, FP16 = ("w8a8", torch.bfloat16), (None, torch.bfloat16), (None, torch.float16)


@functools.cache
def layer_of(quant, dtype):
    layer = MoELayer.from_transformers(hf_blocks.build(hf_blocks.named("glm4_moe")), quant, dtype=dtype)
    layer.w2.normal_() if quant is None else layer.w2.random_(100)  # the block's weights would fit any float type
    return layer


def blank_model(kind):
    model = torch.nn.ModuleDict({"mlp": copy.deepcopy(layer_of(*kind))})
    for tensor in model.buffers():
        tensor.fill_(1)
    return model


def state_of(kind, **changes):
    state = layer_of(*kind).state_dict()
    state |= {name: change(state.get(name)) for name, change in changes.items()}
    return {f"mlp.{name}": tensor for name, tensor in state.items() if tensor is not None}


@pytest.mark.parametrize("options", [{}, {"strict": False}, {"strict": False, "assign": True}], ids=str)
@pytest.mark.parametrize(
    ("saved", "changes", "loading", "message"),
    [
        (BF16, {}, INT8, "w13 in torch.bfloat16, whose values this layer's torch.int8"),
        (INT8, {}, BF16, "w13 in torch.int8"),
        (INT8, {"share": lambda _: None}, BF16, "w13 in torch.int8"),
        (FP16, {}, BF16, "in torch.float16"),
        (INT8, {"shared_w2": torch.Tensor.bfloat16}, INT8, "shared_w2 in torch.bfloat16"),
        (INT8, {"w2": lambda weight: weight.byte() + 128}, INT8, "w2 in torch.uint8"),
        (BF16, {"share": lambda _: None, "shared_w2_scale": lambda _: torch.ones(64)}, BF16, "shared_w2_scale, which"),
        (BF16, {"w2": torch.Tensor.to_sparse}, BF16, "w2 in the layout torch.sparse_coo"),
        (INT8, {"bias": lambda bias: bias.double() / 3}, INT8, "bias in torch.float64"),
        (INT8, {"w2_scale": lambda _: None}, INT8, "w2 without w2_scale"),
        (INT8, {"shared_w13": lambda _: None}, INT8, "shared_w13_scale without shared_w13"),
        (BF16, {"w2_scale": lambda _: torch.ones(16, 64)}, BF16, "w2_scale, which this layer does not"),
        (INT8, {"shared_w2": lambda weight: weight[1:]}, INT8, r"shared_w2 of shape \[31, 64\]"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(saved, changes, loading, message, options):
    model = blank_model(loading)
    with pytest.raises(ValueError, match=f"state dict of mlp has .*{message}"):
        model.load_state_dict(state_of(saved, **changes), **options)
    assert_identical(tuple(model.buffers()), tuple(blank_model(loading).buffers()))


@pytest.mark.parametrize("share", [[0, 1, 0], torch.tensor([0, 1]), torch.tensor([0, 2, 5]), torch.ones(3).to("meta")])
def test_a_damaged_share_is_named(share):
    with pytest.raises(ValueError, match="share in the state dict of mlp must be"):
        blank_model(INT8).load_state_dict(state_of(INT8, share=lambda _: share))


def test_a_strict_load_with_other_keys_changes_nothing():
    layer, state = blank_model(INT8)["mlp"], layer_of(*INT8).state_dict()
    with pytest.raises(RuntimeError, match="has the unexpected keys extra"):
        layer.load_state_dict(state | {"extra": torch.ones(1)})
    del state["bias"]
    with pytest.raises(RuntimeError, match="lacks the keys bias"):
        layer.load_state_dict(state)
    assert_identical(tuple(layer.buffers()), tuple(blank_model(INT8).buffers()))
    assert layer.load_state_dict(state, strict=False).missing_keys == ["bias"]


def test_assigned_tensors_become_contiguous_buffers():
    model = blank_model(BF16)
    state = state_of(BF16, w13=torch.nn.Parameter, w2=lambda weight: weight.mT.contiguous().mT)
    model.load_state_dict(state, assign=True)
    assert_identical(tuple(model.buffers()), tuple(layer_of(*BF16).buffers()))
    assert model["mlp"].w2.is_contiguous()


@pytest.mark.parametrize("assign", [False, True])
def test_another_type_loads_if_no_value_is_lost(assign):
    model = blank_model(BF16)
    with torch.device("meta"):
        model.load_state_dict(state_of(BF16, w2=torch.Tensor.float, gate_weight=torch.Tensor.bfloat16), assign=assign)
    assert model["mlp"].w2.dtype == torch.bfloat16
    assert_identical(tuple(model.buffers()), tuple(layer_of(*BF16).buffers()))


def test_part_of_a_state_loads():
    model = blank_model(INT8)
    assert "mlp.w2" in model.load_state_dict({"mlp.bias": torch.zeros(16)}, strict=False).missing_keys
    assert not model["mlp"].bias.any()
