"""The Python examples of each page run in order, as a reader would paste them."""

import re
from pathlib import Path

import pytest
import transformers

from support import checkpoints, granite

ROOT = Path(__file__).parents[1]
EXAMPLES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))
}


@pytest.fixture(scope="module")
def hub_cache(tmp_path_factory):
    """A Hugging Face cache with a small model under the one hub id that the pages may load."""
    cache = tmp_path_factory.mktemp("hub")
    config = transformers.GraniteMoeConfig(
        vocab_size=64, hidden_size=64, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(checkpoints.cached_model(cache, granite.NAME))
    return cache


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    """A reader has no files of ours."""
    monkeypatch.chdir(tmp_path)


def run_examples(page):
    names = {}
    for block in EXAMPLES[page]:
        if "# needs an NPU" not in block:
            exec(compile(block, page, "exec"), names)
    return names


@pytest.mark.parametrize("page", EXAMPLES)
def test_the_examples_run(page, hub_cache, monkeypatch):
    checkpoints.go_offline(monkeypatch, hub_cache)
    assert run_examples(page).keys() - {"__builtins__"}


@pytest.mark.sweep
def test_the_readme_runs_on_the_published_model():
    assert run_examples("README.md")["layer"].config.experts == 32
