"""Each description of a kernel, and each closed set, against the code that it describes."""

import importlib
from pathlib import Path

import pytest
import torch

import pypto_moe
from pypto_moe import reference
from pypto_moe.interfaces.runtime.launch import load_kernel
from pypto_moe.interfaces.runtime.npu import compiles
from pypto_moe.kernels import catalog, specs
from pypto_moe.kernels.chips import ASCEND_910, ASCEND_950
from pypto_moe.tools.common.names import SCHEMES
from pypto_moe.tools.workloads import FusedExperts, GroupedMatmul, MoeFusion, SelectExperts
from support.cases import SMALL, assert_matches_reference
from support.models import changed

KERNELS = [value for value in vars(catalog).values() if isinstance(value, catalog.Kernel)]
FEW = changed(SMALL, experts=4, top_k=2, groups=1, kept_groups=1)


@pytest.mark.any_pypto
def test_every_kernel_is_described():
    sources = Path(catalog.__file__).parent.glob("*.py")
    assert {path.stem for path in sources if "@pypto.frontend.jit" in path.read_text()} == {k.name for k in KERNELS}


@pytest.mark.any_pypto
@pytest.mark.parametrize("kernel", KERNELS, ids=str)
def test_a_description_matches_the_jit_signature(kernel):
    compiles.redirect_output()
    dynamic = importlib.import_module("pypto").DYNAMIC
    definitions = {definition.name: definition for definition in load_kernel(kernel)._cached_signature[0]}
    assert list(kernel.tensors) == list(definitions)
    for name, definition in definitions.items():
        assert (kernel.tensors[name] is catalog.WEIGHT) == (not definition.explicit_format), name
    assert all(definitions[name].shape[0] is dynamic for name in kernel.per_token)
    assert set(kernel.per_expert) <= set(definitions)


@pytest.mark.parametrize("name", specs.SCORING_FUNCTIONS)
def test_each_scoring_function(device, name):
    assert_matches_reference(SelectExperts(changed(SMALL, scoring=name), 5), device)


@pytest.mark.parametrize("name", specs.ACTIVATIONS)
def test_each_activation(device, name):
    for kind in (FusedExperts, MoeFusion):
        assert_matches_reference(kind(changed(FEW, activation=name), 1), device)


def test_each_format_has_a_scheme_and_so_is_verified():
    launches = (
        FusedExperts(FEW, 1, quant=quant).launches(chip) for quant in SCHEMES for chip in (ASCEND_910, ASCEND_950)
    )
    assert "mxfp8" in MoeFusion.quants and "w4a8" in GroupedMatmul.quants
    others = {specs.MXFP8, specs.MXFP8_ROUNDED_UP, specs.W4A8}
    assert {each[-1].options["format"] for each in launches} | others == set(specs.Format)


@pytest.mark.parametrize("home", [pypto_moe, reference], ids=["op", "reference"])
def test_an_unknown_name_raises(home):
    for option in ("scoring_func", "group_score"):
        with pytest.raises(ValueError, match=f"{option} must be .*, got 'x'"):
            home.select_experts(torch.ones(1, 8), 2, True, **{option: "x"})
    with pytest.raises(ValueError, match=r"activation must be .*, got 'relu'"):
        home.fused_experts(**FusedExperts(FEW, 1).arguments() | {"activation": "relu"})
