import pytest

from pypto_moe import reference
from pypto_moe.interfaces.layer import module
from pypto_moe.interfaces.layer.transformers import experts


@pytest.fixture
def ops_in_torch(monkeypatch):
    """For tests of what the ops are given, across more variants than there is time to compile."""
    for name in ("moe_fusion", "fused_experts", "gate", "select_experts", "ffn_shared_expert_quant"):
        monkeypatch.setattr(module, name, getattr(reference, name))
    monkeypatch.setattr(experts, "fused_experts", reference.fused_experts)
