"""Each rule catches a real kernel that breaks it."""

import pytest
import torch

from pypto_moe.interfaces.cpu import host
from pypto_moe.interfaces.runtime.launch import KernelError
from pypto_moe.kernels import releases
from pypto_moe.kernels.chips import ASCEND_910, ASCEND_950
from pypto_moe.kernels.releases import Release
from pypto_moe.tools.verify.chip_rules import RULES
from pypto_moe.tools.verify.verification import check_code, check_interpreted
from support.cases import faulty_launch
from support.launches import launch_of

BREAKERS = {rule: faulty_launch(rule) for rule in RULES} | {
    "matmul_dtype": faulty_launch("matmul_dtype", torch.randn(32, 64).half(), (32, 32)),
    "nz_operand": faulty_launch("nz_operand", torch.randint(-9, 9, (32, 64), dtype=torch.int8)),
    "topk_limits": faulty_launch("topk_limits", torch.randn(1, 5632), (1, 8)),
    "reduction_limits": faulty_launch("reduction_limits", torch.randn(256, 64)),
    "stored_valid_shape": launch_of(
        "support.faulty_kernels:stores_a_padded_view",
        {"x": torch.randn(8, 64), "out": torch.zeros(5, 64), "other": torch.zeros(5, 64)},
    ),
    "paired_extremes": launch_of(
        "support.faulty_kernels:takes_the_least_of_three", {"x": torch.randn(8, 64), "out": torch.zeros(5, 64)}
    ),
    "scratch_written": launch_of(
        "support.faulty_kernels:reads_unwritten_scratch", {"x": torch.randn(8, 64), "out": torch.zeros(16, 64)}
    ),
}


def test_a_sound_kernel_passes():
    assert (
        check_interpreted(faulty_launch("nothing"), ASCEND_910)
        == check_code(faulty_launch("nothing"), ASCEND_910)[0]
        == []
    )


@pytest.mark.parametrize("rule", RULES)
def test_rule_catches_its_fault(rule):
    """Only the rules about accesses need a run."""
    launch, nz = BREAKERS[rule], ("x",) if rule == "nz_operand" else ()
    if rule in ("cast_path", "nz_operand") and releases.installed() is not Release.WHEEL:
        with pytest.raises(KernelError, match=r"(?i)cast|format"):  # later versions refuse these themselves
            check_code(launch, ASCEND_910, nz)
        return
    needs_run = rule in ("in_range", "scratch_written")
    failures = check_interpreted(launch, ASCEND_910, nz) if needs_run else check_code(launch, ASCEND_910, nz)[0]
    assert any(failure.startswith(f"{rule}: ") and ".md" in failure for failure in failures), failures


def test_only_the_950_multiplies_fp8():
    launch = faulty_launch("square", torch.randn(32, 64).to(torch.float8_e4m3fn), (32, 32))
    assert host.compile_fully(launch, ASCEND_950, nz=False).errors == []
    with pytest.raises(KernelError, match="DAV_3510"):
        host.compile_fully(launch, ASCEND_910, nz=False)
