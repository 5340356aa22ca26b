"""From logits to expert ids and weights."""

from dataclasses import dataclass

import pypto

from pypto_moe.kernels.blocks.matmul import total
from pypto_moe.kernels.blocks.rows import Rows, row_sums, tile_rows, to_fp32, unshared
from pypto_moe.kernels.blocks.scoring import SCORING_FUNCTIONS
from pypto_moe.kernels.jit import given
from pypto_moe.kernels.sizes import MAX_REDUCTION_ROWS, round_up
from pypto_moe.kernels.specs import Routing

# The chip's sort pads with -inf and does not order NaN, so choices are held within +-LIMIT.
LIMIT = 1e30
EXCLUDED = -1e35
MOST_SORTED_GROUPS = 8  # more would take several tiles, and so several sorts


def _two_best_unsorted(grouped: pypto.Tensor) -> pypto.Tensor:
    """The sum of each row's two largest values.

    With many sorts in one task, PyPTO 0.2.0 hands out a pipe flag that a sort also uses, which can hang the core.
    Each sum has a whole row as one operand, since one between two columns can run under a mask of all zeros.
    """
    best = pypto.amax(grouped, -1, True)
    is_best = pypto.ge(pypto.sub(unshared(grouped), best), 0.0)
    copies = pypto.minimum(pypto.sum(pypto.where(is_best, 1.0, 0.0), -1, True), 2.0)
    all_if_tied = pypto.add(unshared(grouped), pypto.mul(pypto.sub(copies, 2.0), -EXCLUDED))
    candidates = pypto.maximum(pypto.where(is_best, EXCLUDED, grouped), all_if_tied)  # for the second place
    return pypto.amax(pypto.add(candidates, best), -1, True)


def _exclude_groups(rows: Rows, choice: pypto.Tensor, routing: Routing, task_rows: int) -> pypto.Tensor:
    """Push the experts outside each token's best groups below every other choice."""
    experts, groups = choice.shape[1], routing.groups
    members = experts // groups
    by_group = Rows(0, rows.size * groups, rows.valid * groups)
    group_rows = min(task_rows * groups, MAX_REDUCTION_ROWS)

    grouped = _reshape(by_group, pypto.minimum(choice, LIMIT), members)
    tile_rows(group_rows, members)
    if routing.group_score == "max":
        score = pypto.amax(grouped, -1, True)
    elif groups > MOST_SORTED_GROUPS:
        score = _two_best_unsorted(grouped)
    else:
        score = pypto.sum(pypto.topk(grouped, 2, -1, True)[0], -1, True)

    score = _reshape(rows, score, groups)
    tile_rows(task_rows, groups)
    kept = pypto.topk(score, routing.kept_groups, -1, True)[1]
    penalty = _reshape(by_group, pypto.scatter(rows.full(groups, EXCLUDED), 1, kept, 0.0), 1)

    tile_rows(by_group.size, members)  # PyPTO's broadcast of part of a tile breaks the pto headers' rules
    masked = _reshape(rows, pypto.add(unshared(grouped), penalty), experts)
    tile_rows(task_rows, experts)
    return masked


def _reshape(rows: Rows, x: pypto.Tensor, width: int) -> pypto.Tensor:
    return pypto.reshape(x, [rows.size, width], valid_shape=[rows.valid, width])


def _clamped(index: pypto.Tensor, count: int) -> pypto.Tensor:
    return pypto.cast(pypto.minimum(pypto.maximum(to_fp32(index), 0.0), count - 1.0), pypto.DT_INT32)


@dataclass(frozen=True)
class Router:
    """A kernel's own arguments. int64 tensors come as pairs of int32 words, the low one first."""

    bias: pypto.Tensor
    tid2eid: pypto.Tensor
    input_ids: pypto.Tensor
    topk_weights: pypto.Tensor
    topk_ids: pypto.Tensor
    routing: Routing
    columns: tuple[int, int]  # where the weights and the ids start in their buffers

    def _best(self, rows: Rows, scores: pypto.Tensor, task_rows: int) -> pypto.Tensor:
        """The ids of each row's best experts, best first."""
        choice = scores if given(self.bias) is None else pypto.add(scores, rows.repeat(self.bias))
        choice = pypto.where(pypto.ge(choice, -LIMIT), choice, -LIMIT)
        if self.routing.groups > 1:
            choice = _exclude_groups(rows, choice, self.routing, task_rows)
        return pypto.topk(choice, self.routing.top_k, -1, True)[1]

    def _looked_up(self, rows: Rows, experts: int, task_rows: int) -> pypto.Tensor:
        """The ids in each token's row of the table."""
        (vocabulary, words), top_k = self.tid2eid.shape, self.routing.top_k
        tokens = _clamped(rows.load_column(self.input_ids, 0), vocabulary)
        pypto.set_vec_tile_shapes(task_rows, 8, round_up(words, 8))
        # PyPTO does not pad a gather of one column to 32 bytes. So such a table gets a second column, of padding.
        width = max(words, 2)
        table = Rows(0, vocabulary, vocabulary).padded(self.tid2eid, width)
        gathered = pypto.index_select(table, 0, tokens)
        entries = rows.columns(pypto.reshape(gathered, [rows.size, width], valid_shape=[rows.valid, words]), 0, words)
        tile_rows(task_rows, max(experts, words))
        if words > top_k:
            low_words = pypto.cast(
                rows.repeat(pypto.unsqueeze(pypto.arange(0.0, float(words), 2.0), 0)), pypto.DT_INT32
            )
            entries = pypto.gather(entries, 1, low_words)
        return _clamped(entries, experts)

    def route(self, rows: Rows, logits: pypto.Tensor, task_rows: int) -> tuple[pypto.Tensor, pypto.Tensor]:
        """The weights and the ids."""
        routing, is_hashed = self.routing, given(self.tid2eid) is not None
        scores = SCORING_FUNCTIONS[routing.scoring](rows, logits)
        ids = self._looked_up(rows, logits.shape[1], task_rows) if is_hashed else self._best(rows, scores, task_rows)
        weights = pypto.gather(scores, 1, ids)
        if routing.renormalize:
            weights = pypto.div(unshared(weights), pypto.add(row_sums(weights), 1e-20))
        return weights if routing.factor == 1 else pypto.mul(weights, routing.factor), ids

    def store(self, rows: Rows, terms: list[pypto.Tensor], task_rows: int, logits_out: pypto.Tensor | None) -> None:
        """Route the rows whose logits are the sum of `terms`, or only store those if there is no place for ids."""
        # A reshape stays within a task only if it takes a whole tensor of one tile.
        step = task_rows if self.routing.groups > 1 or given(self.tid2eid) is not None else rows.size
        for first in range(0, rows.size, step):
            part = rows.part(first, step)
            tile_rows(task_rows, terms[0].shape[1])
            logits = total(terms if part is rows else [Rows(first, step, part.valid).load(term) for term in terms])
            if logits_out is not None:
                # PyPTO loses the row offset when a part of a matmul's result is stored as it is. Adding 0 copies it.
                part.store(logits if part is rows or len(terms) > 1 else pypto.add(logits, 0.0), logits_out)
            if given(self.topk_ids) is not None:
                weights, ids = self.route(part, logits, task_rows)
                part.store(weights, self.topk_weights, self.columns[0])
                part.store(ids, self.topk_ids, self.columns[1])

    def store_from(self, rows: Rows, scratch: pypto.Tensor, task_rows: int, logits_out: pypto.Tensor | None) -> None:
        """The same for logits that an earlier loop has left in `scratch`."""
        logits = Rows(0, rows.size, rows.valid).load(scratch)
        if logits_out is not None:
            # If the view is stored as it is, PyPTO loses its valid shape in the top-k. Adding 0 copies it.
            tile_rows(task_rows, scratch.shape[1])
            rows.store(pypto.add(logits, 0.0), logits_out)
        self.store(rows, [logits], task_rows, None)
