"""vLLM calls `register` in each of its processes, through the entry point in pyproject.toml."""


def register() -> None:
    from vllm import ModelRegistry

    import pypto_moe

    # Under the name in the checkpoint's config.json, so that it takes the place of vLLM's own class.
    ModelRegistry.register_model("Glm4MoeForCausalLM", "pypto_glm.model:Glm4MoeForCausalLM")
    pypto_moe.register_vllm()
