"""A trained model, and its activations on real text."""

import functools
from pydoc_data.topics import topics

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "ibm-granite/granite-3.1-1b-a400m-instruct"
SENTENCE = (
    "When the tide went out that evening, the fishermen of the small northern harbour counted 47 boats, mended their "
    "nets by lamplight, and argued about whether the price of herring would rise again before the first snow fell."
)
PROSE = " ".join(topics["objects"].split())  # "Objects, values and types", from the Python language reference


@functools.cache
def folder():
    try:
        return snapshot_download(NAME)
    except OSError as error:
        pytest.skip(f"{NAME} cannot be downloaded: {error}")


def load(dtype=torch.float32, **options):
    return AutoModelForCausalLM.from_pretrained(folder(), dtype=dtype, **options).eval().requires_grad_(False)


def tokens(text=SENTENCE):
    return AutoTokenizer.from_pretrained(folder())(text, return_tensors="pt").input_ids


def blocks_and_inputs():
    """Each MoE block in fp32, and the hidden states [T, H] that it gets, in bf16."""
    model, inputs = load(experts_implementation="eager"), []
    blocks = [layer.block_sparse_moe for layer in model.model.layers]
    hooks = [block.register_forward_pre_hook(lambda _, given: inputs.append(given[0][0])) for block in blocks]
    model(tokens())
    for hook in hooks:
        hook.remove()
    return [(block, x.bfloat16()) for block, x in zip(blocks, inputs, strict=True)]
