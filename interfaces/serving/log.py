"""The plugin's logger."""

import logging

logger = logging.getLogger("vllm.pypto_moe")  # under "vllm", it gets vLLM's handler and level
