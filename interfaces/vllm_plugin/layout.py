"""What vLLM-Ascend does to a rank's tokens between the gate and the routed experts."""

from typing import Any, NamedTuple

from vllm_ascend.ascend_forward_context import MoECommType, select_moe_comm_method
from vllm_ascend.utils import enable_sp, enable_sp_by_pass


class Layout(NamedTuple):
    exchanges: frozenset[Any]  # the MoECommTypes in use: each batch gets one, by its size
    sequence_parallel: bool
    gathered_ranks: int  # an all-gather joins the batches of this many ranks
    tensor_ranks: int  # the other exchanges split a batch among this many
    max_tokens: int

    @classmethod
    def of(cls, config: Any) -> "Layout":
        parallel, max_tokens = config.parallel_config, config.scheduler_config.max_num_batched_tokens
        return cls(
            frozenset(select_moe_comm_method(num_tokens, config) for num_tokens in (1, max_tokens)),
            bool(enable_sp(config) or enable_sp_by_pass()),
            parallel.data_parallel_size * parallel.prefill_context_parallel_size,
            parallel.tensor_parallel_size,
            max_tokens,
        )

    def tokens_seen(self, op: str, batch: int) -> set[int]:
        """The token counts that `op` may be called with in a batch of this size."""
        share = -(-batch // self.tensor_ranks)
        if op not in ("select_experts", "fused_experts"):  # these two run after the exchange
            return {share if self.sequence_parallel else batch}
        return {batch * self.gathered_ranks if kind == MoECommType.ALLGATHER else share for kind in self.exchanges}
