import json

import pytest


@pytest.fixture
def small(tmp_path):
    """Options that name a small model, with an fp32 gate."""
    sizes = {"hidden_size": 256, "n_routed_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "glm4_moe"} | sizes))
    return "--model", tmp_path / "config.json"
