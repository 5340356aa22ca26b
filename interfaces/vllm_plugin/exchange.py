"""What vLLM-Ascend does to a rank's tokens between the gate and the routed experts."""

from types import ModuleType
from typing import Any

import torch

from pypto_moe.interfaces.vllm_plugin.layer import Layer
from pypto_moe.interfaces.vllm_plugin.releases.common import all_gathers, batch_all_gathers


def most_tokens(config: Any) -> int:
    """In a batch of one rank. Context parallelism shares a prefill among its ranks, and pads each request a little."""
    scheduler, ranks = config.scheduler_config, config.parallel_config.prefill_context_parallel_size
    return min(
        scheduler.max_num_batched_tokens, -(-scheduler.max_num_batched_tokens // ranks) + 2 * scheduler.max_num_seqs
    )


class Exchange:
    def __init__(self, release: ModuleType, config: Any, layer: Layer) -> None:
        parallel = config.parallel_config
        self.release, self.config, self.layer = release, config, layer
        self.sequence_parallel = layer.sequence_parallel
        self.max_tokens = most_tokens(config)
        self.tensor_ranks = parallel.tensor_parallel_size  # MC2 and all-to-all split a batch among this many
        self.gathered_ranks = parallel.data_parallel_size * parallel.prefill_context_parallel_size
        # Each batch gets its exchange by its size.
        self.all_gathers = {all_gathers(config, tokens) for tokens in (1, self.max_tokens)}
        self.may_move_rows = any(self._moves_rows(gathers, is_share=False) for gathers in self.all_gathers)

    def _moves_rows(self, gathers: bool, is_share: bool) -> bool:
        if gathers:
            return self.sequence_parallel or self.gathered_ranks > 1
        return self.tensor_ranks > 1 and not is_share

    def moves_rows(self) -> bool:
        """Whether the top-k of the present batch sees other tokens than the gate. Padding after them does not count."""
        return self.may_move_rows and self._moves_rows(batch_all_gathers(), self.layer.batch_is_share())

    def tokens_seen(self, op: str, batch: int) -> set[int]:
        """The token counts that the layer may have at the step of `op`, in a batch of this size."""
        share = -(-batch // self.tensor_ranks)
        if op not in ("select_experts", "fused_experts"):  # these two run after the exchange
            return {share if self.sequence_parallel else batch}
        return {batch * self.gathered_ranks if gathers else share for gathers in self.all_gathers}

    def forward_context(self, tokens: int) -> Any:
        """That of a batch in which each data-parallel rank has this many tokens."""
        across_ranks = torch.full((self.config.parallel_config.data_parallel_size,), tokens, dtype=torch.int32)
        return self.release.forward_context(self.config, tokens, across_ranks)
