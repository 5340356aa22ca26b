"""A layer that is asked for an NPU on a machine without one."""

import pytest

from pypto_moe import MoELayer
from pypto_moe.interfaces.runtime import npu
from support import checkpoints


@pytest.mark.any_pypto
@pytest.mark.skipif(npu.is_expected(), reason="this machine has an NPU")
@pytest.mark.parametrize("name", ["npu", "npu:1"])
def test_the_error_names_the_cause_and_the_mend(tmp_path, name):
    checkpoints.save(tmp_path)
    with pytest.raises(RuntimeError, match=rf"device='{name}' needs an NPU and torch_npu.*Install torch_npu and CANN"):
        MoELayer.from_checkpoint(tmp_path, 1, device=name)
