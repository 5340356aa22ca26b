"""The Python examples of each page run in order, as a reader would paste them."""

import re
from pathlib import Path

import pytest
import transformers

from support import granite
from support.hf_models import small_model

ROOT = Path(__file__).parents[1]
EXAMPLES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A folder with small models under the names that the pages load."""
    folder = tmp_path_factory.mktemp("models")
    small_model("glm4_moe").save_pretrained(folder / "GLM-4.5-Air")
    config = transformers.GraniteMoeConfig(
        vocab_size=64, hidden_size=64, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / granite.NAME)
    return folder


@pytest.mark.parametrize("page", EXAMPLES)
def test_the_examples_run(page, models, monkeypatch):
    monkeypatch.chdir(models)
    names = {}
    for block in EXAMPLES[page]:
        if "# needs an NPU" not in block:
            exec(compile(block, page, "exec"), names)
    assert names.keys() - {"__builtins__"}
